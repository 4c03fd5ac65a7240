"""Templates: a read-only root image, and a manifest that says how commands run in it."""

import hashlib
import time
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from spacebox.images.debian import Debian, Progress
from spacebox.images.oci.config import ImageConfig
from spacebox.model.templates.built_in import BASE, ON_DEMAND

IMAGE = "template"
_FILE = "manifest.json"

ROOT = "0"
BUILT_IN_ENV = {"LANG": "C.UTF-8"}
SEED_HOME = "/home/user"
SEED_PACKAGES = (
    *("bash", "ca-certificates", "curl", "git", "less", "make", "procps", "sudo"),
    *("python3", "python3-pip", "python3-venv", "python-is-python3"),
    *("file", "jq", "openssh-client", "patch", "ripgrep", "unzip", "wget", "xz-utils"),
    *("iproute2", "nftables"),  # `spacebox verify` needs these.
)
SEED_SCRIPT = """
mkdir -p /usr/share/man/man1
useradd --create-home --shell /bin/bash --uid 1000 user
# For code that must not get round its limits: it has no sudo.
useradd --create-home --shell /bin/bash --system runner
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/user
cat >> /etc/sudoers.d/user <<END
Defaults env_keep += "SSL_CERT_FILE *_CA_BUNDLE *_CAINFO NODE_EXTRA_CA_CERTS UV_NATIVE_TLS"
Defaults env_keep += "JAVA_TOOL_OPTIONS GRPC_DEFAULT_SSL_ROOTS_FILE_PATH *=spacebox-placeholder-*"
END
chmod 440 /etc/sudoers.d/user
# The whole machine is disposable, so pip need not protect it.
rm -f /usr/lib/python3*/EXTERNALLY-MANAGED
# These came from the host that built the image.
: > /etc/resolv.conf
: > /etc/hostname
"""
BASE_PACKAGES = (
    *SEED_PACKAGES,
    *("build-essential", "python3-dev", "nodejs", "npm", "socat"),
)
BASE_SCRIPT = f"""{SEED_SCRIPT}
mkdir /code
chmod -R a+rwX /usr/local /code
"""


@dataclass(frozen=True)
class Service:
    """The command that is already running when a sandbox starts, and its ready check."""

    command: list[str] | None
    ready_command: list[str] | None
    ready_timeout_seconds: float
    user: str | None
    # Whether the command may be a one-shot tool, so that its failure is only a warning.
    optional: bool = False


@dataclass(frozen=True, kw_only=True)
class Config:
    user: str
    env: dict[str, str]
    # None means the home of the user who runs the command.
    workdir: str | None = None
    shell: list[str] | None = None
    service: Service | None = None
    # The command that serves `run_code`. It is separate, so that a CMD does not replace it.
    interpreter: list[str] | None = None
    # Docker's engine. It is separate for the same reason, and starts before the service.
    daemon: Service | None = None
    # What a Dockerfile that is FROM this inherits.
    entrypoint: list[str] | None = None
    onbuild: list[str] | None = None
    # Whether the image holds copies of a sandbox's plain directories, to unpack at the first boot.
    has_saved_directories: bool = False

    @staticmethod
    def of_image(image: ImageConfig) -> "Config":
        config = Config(**vars(image))
        return replace(config, user=image.user or ROOT, workdir=image.workdir or "/")


@dataclass(frozen=True, kw_only=True)
class Manifest(Config):
    description: str
    digest: str
    built_at: float

    @staticmethod
    def read(folder: Path) -> "Manifest":
        return _MANIFEST.validate_json((folder / _FILE).read_bytes())

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_bytes(_MANIFEST.dump_json(self))


_MANIFEST = TypeAdapter(Manifest)


def describe(
    folder: Path,
    description: str,
    user: str,
    env: dict[str, str],
    interpreter: list[str] | None = None,
    daemon: Service | None = None,
) -> None:
    """Write the manifest of the image in `folder`."""
    with (folder / IMAGE).open("rb") as image:
        digest = f"sha256:{hashlib.file_digest(image, 'sha256').hexdigest()}"
    config = Config(user=user, env=env, interpreter=interpreter, daemon=daemon)
    now = time.time()
    Manifest(description=description, digest=digest, built_at=now, **vars(config)).write(folder)


def build_seed(debian: Debian, folder: Path, progress: Progress) -> None:
    debian.install(SEED_PACKAGES, SEED_SCRIPT, folder / IMAGE, progress)
    description = f"Debian {debian.suite} with bash, Python, git, make, curl and small tools"
    describe(folder, description, user="user", env=BUILT_IN_ENV)


def build_base(debian: Debian, folder: Path, progress: Progress) -> None:
    debian.install(BASE_PACKAGES, BASE_SCRIPT, folder / IMAGE, progress)
    describe(folder, ON_DEMAND[BASE], user="user", env=BUILT_IN_ENV)
