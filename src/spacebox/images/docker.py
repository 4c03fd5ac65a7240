"""The built-in template `docker`: an engine whose containers trust what the sandbox trusts."""

import json
import posixpath
import shlex
from dataclasses import replace
from pathlib import Path

from spacebox.guest.net import trust_paths
from spacebox.images import templates
from spacebox.images.debian import Debian, Progress
from spacebox.images.templates import Service
from spacebox.model.templates.built_in import DOCKER, ON_DEMAND

PACKAGES = (
    *templates.SEED_PACKAGES,
    *("docker.io", "docker-cli", "docker-buildx", "docker-compose", "kmod"),
)
# These have no Compose v2 and no buildx.
_TOO_OLD = ("bullseye", "bookworm", "oldoldstable")

_OURS = "/usr/local/lib/spacebox"
# A container's /dev is a tmpfs, so a mount point in it reaches no layer. A mount over the image's
# own bundle would also break `update-ca-certificates`.
_IN_CONTAINER = "/dev/.spacebox"


def _in_container(path: str) -> str:
    return posixpath.join(_IN_CONTAINER, posixpath.basename(path))


# apt and wget ignore SSL_CERT_FILE where they are built with GnuTLS.
_CONFIGS = {
    "APT_CONFIG": (f"{_OURS}/apt.conf", 'Acquire::https::CAInfo "{}";'),
    "SYSTEM_WGETRC": (f"{_OURS}/wgetrc", "ca_certificate = {}"),
}
_MOUNTED = (
    *(trust_paths.ANCHOR, trust_paths.BUNDLE, trust_paths.JAVA_TRUSTSTORE),
    *(path for path, _ in _CONFIGS.values()),
)


def _trust() -> str:
    """The mounts and variables that each container gets, as JSON."""
    env = trust_paths.ENVIRONMENT | {name: path for name, (path, _) in _CONFIGS.items()}
    for path in _MOUNTED:
        env = {name: value.replace(path, _in_container(path)) for name, value in env.items()}
    mounts = [
        {"source": path, "destination": _in_container(path), "options": ["bind", "ro"]}
        for path in _MOUNTED
    ]
    return json.dumps({"env": env, "mounts": mounts})


# A container keeps a variable that it sets, unless that only names the usual bundle.
_ADD_TRUST = f"""
def add_variables:
  ((.env // []) - [$trust[0].env | keys[] | . + "={trust_paths.BUNDLE}"]) as $own
  | ($trust[0].env | delpaths([$own[] | split("=")[:1]])) as $ours
  | .env = $own + [$ours | to_entries[] | "\\(.key)=\\(.value)"];
def add_mounts:
  .mounts += [$trust[0].mounts[] | .source |= ($ARGS.named[.] // .)];
if has("ociVersion") then (.process |= add_variables) | add_mounts else add_variables end
"""
_REAL_RUNC = f"{_OURS}/runc"
_RUNC = f"""#!/bin/sh
# Gives each container, build step and `docker exec` the sandbox's certificates, then runs runc.
PATH=$PATH:/usr/sbin:/usr/bin
add_trust() {{
    file=$1 && shift
    jq --slurpfile trust {_OURS}/trust.json --from-file {_OURS}/add-trust.jq "$@" \\
        "$file" > "$file.new" && mv "$file.new" "$file"
}}
# An image that has added authorities of its own gets a bundle with those too.
add_to_container() {{
    root=$(cd "$1" && realpath "$(jq --raw-output .root.path config.json)")
    own=$(find "$root/usr/local/share/ca-certificates" "$root/etc/pki/ca-trust/source/anchors" \\
        -type f -exec sed -n '/BEGIN CERTIFICATE/,/END CERTIFICATE/p' {{}} + 2> /dev/null)
    if [ -z "$own" ]; then add_trust "$1/config.json"; return; fi
    {{ cat {trust_paths.BUNDLE}; echo "$own"; }} > "$1/bundle.crt" && chmod 644 "$1/bundle.crt"
    add_trust "$1/config.json" --arg {trust_paths.BUNDLE} "$1/bundle.crt"
}}
previous=
for argument; do
    case $previous in
        --bundle) add_to_container "$argument" ;;
        --process) add_trust "$argument" ;;
    esac
    previous=$argument
done
exec {_REAL_RUNC} "$@"
"""
_START = f"""#!/bin/sh -e
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin
# After a cold boot, what the last daemon left in /run is stale.
if ! mountpoint --quiet /run/docker; then
    rm -f /run/docker.pid
    mount --mkdir -t tmpfs -o mode=700 tmpfs /run/docker
fi
# For containers that mount this /dev read-only.
mkdir -p {_IN_CONTAINER}
touch {" ".join(map(_in_container, _MOUNTED))}
# A fork bomb in a container must leave room for commands.
mkdir -p /sys/fs/cgroup/docker
echo $(($(cat /proc/sys/kernel/threads-max) / 2)) > /sys/fs/cgroup/docker/pids.max
exec dockerd >> /var/log/docker.log 2>&1
"""
_PROGRAMS = {"/usr/sbin/runc": _RUNC, "/usr/local/sbin/start-docker": _START}
_FILES = {
    **_PROGRAMS,
    f"{_OURS}/trust.json": _trust(),
    f"{_OURS}/add-trust.jq": _ADD_TRUST,
    **{path: line.format(_in_container(trust_paths.BUNDLE)) for path, line in _CONFIGS.values()},
}
SCRIPT = "\n".join(
    [
        templates.SEED_SCRIPT,
        "usermod --append --groups docker user",
        f"mkdir -p {_OURS}",
        f"dpkg-divert --rename --divert {_REAL_RUNC} /usr/sbin/runc",
        *(f"printf '%s\\n' {shlex.quote(text)} > {path}" for path, text in _FILES.items()),
        f"chmod 755 {' '.join(_PROGRAMS)}",
    ]
)
DAEMON = Service(
    command=["/usr/local/sbin/start-docker"],
    ready_command=["curl", "-fsS", "--unix-socket", "/run/docker.sock", "http://docker/_ping"],
    ready_timeout_seconds=300,
    user="root",
)


def source(debian: Debian) -> Debian:
    return replace(debian, suite="trixie") if debian.suite in _TOO_OLD else debian


def build(debian: Debian, folder: Path, progress: Progress) -> None:
    source(debian).install(PACKAGES, SCRIPT, folder / templates.IMAGE, progress)
    templates.describe(folder, ON_DEMAND[DOCKER], "user", templates.BUILT_IN_ENV, daemon=DAEMON)
