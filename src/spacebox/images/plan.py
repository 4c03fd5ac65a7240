"""Reads a stage of a recipe into what must happen in a guest, and how its commands will run."""

import posixpath
import re
from dataclasses import dataclass, field, replace

from spacebox.images.templates import Config, Service
from spacebox.model import recipe, words
from spacebox.model.arch import Arch
from spacebox.model.errors import BuildError, InvalidRequestError
from spacebox.model.values import Command

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MAX_ENV_BYTES = 256 * 1024
_APT = (
    "apt-get update && DEBIAN_FRONTEND=noninteractive "
    'apt-get install -y --no-install-recommends "$@" && rm -rf /var/lib/apt/lists/*'
)
_INSTALLERS = {
    "apt": ["/bin/sh", "-c", _APT, "apt"],
    "pip": ["python3", "-m", "pip", "install", "--no-cache-dir"],
    "npm": ["npm", "install"],
    "npm_global": ["npm", "install", "--global"],
}
# Otherwise the browsers would land in root's home.
_PLAYWRIGHT_ENV = {"PLAYWRIGHT_BROWSERS_PATH": "/opt/playwright"}
ROOT = "0"


@dataclass(frozen=True)
class Gather:
    stage: int
    sources: tuple[str, ...]


@dataclass(frozen=True)
class Place:
    """With no content, it just makes the directory `dest`."""

    dest: str
    owner: str | None = None
    mode: int | None = None
    single_file: bool = False
    inline_base64: str | None = None
    blob: str | None = None
    archive: str | None = None
    gather: Gather | None = None


@dataclass
class Plan:
    config: Config
    args: dict[str, str]
    # Each with its step's label.
    actions: list[tuple[str, Command | Place]] = field(default_factory=list)


class Planner:
    def __init__(self, config: Config, args: dict[str, str], arch: Arch, syntax: str) -> None:
        self._plan = Plan(config, dict(args))
        self._docker = syntax == "dockerfile"
        platform = {"OS": "linux", "ARCH": arch.debian, "PLATFORM": f"linux/{arch.debian}"}
        self._predefined = {
            side + name: value for side in ("TARGET", "BUILD") for name, value in platform.items()
        }

    def plan(self, steps: list[recipe.Step]) -> Plan:
        for step in steps:
            try:
                if action := self._read(step):
                    self._plan.actions.append((step.describe(), action))
            except InvalidRequestError as error:
                raise BuildError(f"{step.describe()}: {error.message}") from None
        return self._plan

    @property
    def _variables(self) -> dict[str, str]:
        variables = self._predefined | self._plan.args | self._plan.config.env
        if sum(len(name) + len(value) for name, value in variables.items()) > _MAX_ENV_BYTES:
            raise InvalidRequestError(f"the variables hold more than {_MAX_ENV_BYTES} bytes")
        return variables

    def _read(self, step: recipe.Step) -> Command | Place | None:
        config = self._plan.config
        if step.run:
            user = step.run.user or (config.user if self._docker else ROOT)
            return self._command(self._argv(step.run.command), user)
        if install := step.package_install:
            user = config.user if install.manager == "npm" else ROOT
            return self._command([*_INSTALLERS[install.manager], *install.packages], user)
        if step.playwright_install:
            self._set(env=config.env | _PLAYWRIGHT_ENV)
            argv = ["playwright", "install", "--with-deps", *step.playwright_install.browsers]
            return self._command(argv, ROOT)
        if step.copy_files:
            return self._place(step.copy_files)
        if step.workdir:
            self._set(workdir=(path := self._path(step.workdir).rstrip("/") or "/"))
            return Place(posixpath.join(path, ""), config.user)
        self._configure(step, config)
        return None

    def _configure(self, step: recipe.Step, config: Config) -> None:
        if step.env:
            self._set(env=config.env | {k: self._word(v) for k, v in step.env.vars.items()})
        elif step.arg:
            self._plan.args[step.arg.name] = self._word(step.arg.value)
        elif step.user:
            self._set(user=self._word(step.user) or ROOT)
        elif step.shell:
            self._set(shell=step.shell)
        elif runtime := step.set_runtime:
            start, ready = (
                self._argv(script) if script else None
                for script in (runtime.command, runtime.ready_command)
            )
            self._set(service=Service(start, ready, runtime.ready_timeout_seconds, runtime.user))
        else:
            self._set(service=None)

    def _set(self, **changes: object) -> None:
        self._plan.config = replace(self._plan.config, **changes)  # type: ignore[arg-type]

    def _word(self, word: str) -> str:
        return words.expand(word, {"PATH": _PATH} | self._variables) if self._docker else word

    def _path(self, word: str) -> str:
        path = posixpath.join(self._plan.config.workdir or "/", self._word(word))
        is_directory = posixpath.basename(path) in ("", ".", "..")
        return posixpath.join("/", posixpath.normpath(path).lstrip("/"), *[""] * is_directory)

    def _argv(self, script: str | list[str]) -> list[str]:
        shell = self._plan.config.shell or ["/bin/sh", "-c"]
        return [*shell, script] if isinstance(script, str) else script

    def _command(self, argv: list[str], user: str) -> Command:
        return Command(argv, self._plan.config.workdir, self._variables, user)

    def _place(self, copy: recipe.Copy) -> Place:
        mode = self._word(copy.mode) if copy.mode else None
        if mode is not None and not re.fullmatch(r"0?[0-7]{3,4}", mode):
            raise InvalidRequestError("a mode must be in octal, such as 755")
        dest, is_bytes = self._path(copy.dest), copy.archive_sha256 is None and not copy.sources
        if is_bytes and dest.endswith("/"):
            raise InvalidRequestError("dest must name the file")
        sources = tuple(map(self._word, copy.sources))
        return Place(
            dest,
            self._word(copy.owner) if copy.owner else None,
            int(mode, 8) if mode else None,
            copy.single_file,
            copy.inline_bytes_base64,
            copy.blob_sha256,
            copy.archive_sha256,
            None if copy.from_stage is None else Gather(copy.from_stage, sources),
        )
