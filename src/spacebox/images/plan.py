"""Plans one stage of a recipe: the actions to run in a guest, and the resulting config."""

import posixpath
import re
from collections import ChainMap
from dataclasses import dataclass, field, replace

from spacebox.host.arch import Arch
from spacebox.images.templates import Config, Service
from spacebox.model.errors import BuildError, InvalidRequestError
from spacebox.model.sandbox.commands import Command
from spacebox.model.templates import recipe
from spacebox.util import shell_words

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MAX_VARIABLES, _MAX_ENV_BYTES = 2048, 256 * 1024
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
    """Puts files at `dest`, or with no content makes that directory.

    The names and values of its fields are part of the build cache's keys.
    """

    dest: str
    owner: str | None = None
    mode: int | None = None
    single_file: bool = False
    inline_base64: str | None = None
    blob: str | None = None
    archive: str | None = None
    gather: Gather | None = None
    below: str | None = None


@dataclass
class Plan:
    config: Config
    args: dict[str, str]
    # Each action has the label of its step.
    actions: list[tuple[str, Command | Place]] = field(default_factory=list)


class Planner:
    def __init__(self, config: Config, args: dict[str, str], arch: Arch, syntax: str) -> None:
        self._plan = Plan(config, dict(args))
        self._docker = syntax == "dockerfile"
        platform = {"OS": "linux", "ARCH": arch.debian, "PLATFORM": f"linux/{arch.debian}"}
        self._predefined = {
            side + name: value for side in ("TARGET", "BUILD") for name, value in platform.items()
        }
        # The variables as they stand before the current step.
        self._variables = self._predefined | args | config.env

    def plan(self, steps: list[recipe.Step]) -> Plan:
        """Plan the steps. This may take a second or two, so call it on a thread."""
        for step in steps:
            try:
                if action := self._plan_step(step):
                    self._plan.actions.append((step.describe(), action))
                self._variables = self._predefined | self._plan.args | self._plan.config.env
                _check_size(self._variables)
            except InvalidRequestError as error:
                raise BuildError(f"{step.describe()}: {error.message}") from None
        return self._plan

    def _plan_step(self, step: recipe.Step) -> Command | Place | None:
        config = self._plan.config
        if step.run:
            user = step.run.user or (config.user if self._docker else ROOT)
            return self._command(self._argv(step.run.command), user)
        if install := step.package_install:
            user = config.user if install.manager == "npm" else ROOT
            return self._command([*_INSTALLERS[install.manager], *install.packages], user)
        if step.playwright_install:
            self._set(env=config.env | _PLAYWRIGHT_ENV)
            self._variables = self._variables | _PLAYWRIGHT_ENV
            argv = ["playwright", "install", "--with-deps", *step.playwright_install.browsers]
            return self._command(argv, ROOT)
        if step.copy_files:
            return self._place(step.copy_files)
        if step.workdir:
            path = self._path(step.workdir).rstrip("/") or "/"
            self._set(workdir=path)
            return Place(posixpath.join(path, ""), config.user)
        self._configure(step, config)
        return None

    def _configure(self, step: recipe.Step, config: Config) -> None:
        if step.env:
            self._set(env=config.env | {k: self._expand(v) for k, v in step.env.vars.items()})
        elif step.arg:
            self._plan.args[step.arg.name] = self._expand(step.arg.value)
        elif step.user:
            self._set(user=self._expand(step.user) or ROOT)
        elif step.shell:
            self._set(shell=step.shell)
        elif step.set_runtime:
            self._set(service=self._service(step.set_runtime, config.service))
        else:
            self._set(service=None)

    def _service(self, new: recipe.SetRuntime, old: Service | None) -> Service | None:
        """Inherit each field that is not given, as Docker does with CMD and HEALTHCHECK."""
        old = old or Service(None, None, recipe.READY_SECONDS, None)
        start = self._argv(new.command) if new.command else old.command
        ready = self._argv(new.ready_command) if new.ready_command else old.ready_command
        ready = None if new.no_ready_check else ready
        seconds = new.ready_timeout_seconds or old.ready_timeout_seconds
        return Service(start, ready, seconds, new.user or old.user) if start or ready else None

    def _set(self, **changes: object) -> None:
        self._plan.config = replace(self._plan.config, **changes)  # type: ignore[arg-type]

    def _expand(self, word: str) -> str:
        if not self._docker:
            return word
        return shell_words.expand(word, ChainMap(self._variables, {"PATH": _PATH}))

    def _path(self, word: str) -> str:
        path = posixpath.join(self._plan.config.workdir or "/", self._expand(word))
        is_directory = posixpath.basename(path) in ("", ".", "..")
        path = "/" + posixpath.normpath(path).lstrip("/")
        return posixpath.join(path, "") if is_directory else path

    def _argv(self, script: str | list[str]) -> list[str]:
        shell = self._plan.config.shell or ["/bin/sh", "-c"]
        return [*shell, script] if isinstance(script, str) else script

    def _command(self, argv: list[str], user: str) -> Command:
        return Command(argv, self._plan.config.workdir, self._variables, user)

    def _place(self, copy: recipe.Copy) -> Place:
        mode = self._expand(copy.mode) if copy.mode else None
        if mode is not None and not re.fullmatch(r"0?[0-7]{3,4}", mode):
            raise InvalidRequestError("a mode must be in octal, such as 755")
        dest, is_bytes = self._path(copy.dest), copy.archive_sha256 is None and not copy.sources
        if is_bytes and dest.endswith("/"):
            raise InvalidRequestError("dest must name the file")
        owner = self._expand(copy.owner) if copy.owner else None
        sources = tuple(map(self._expand, copy.sources))
        return Place(
            dest=dest,
            owner=self._plan.config.user if owner == recipe.CURRENT_USER else owner,
            mode=int(mode, 8) if mode else None,
            single_file=copy.single_file,
            inline_base64=copy.inline_bytes_base64,
            blob=copy.blob_sha256,
            archive=copy.archive_sha256,
            gather=None if copy.from_stage is None else Gather(copy.from_stage, sources),
            below=copy.below,
        )


def _check_size(variables: dict[str, str]) -> None:
    size = sum(map(len, variables)) + sum(map(len, variables.values()))
    if len(variables) > _MAX_VARIABLES or size > _MAX_ENV_BYTES:
        message = f"there may be {_MAX_VARIABLES} variables, of {_MAX_ENV_BYTES} bytes in all"
        raise InvalidRequestError(message)
