"""Plans one stage of a recipe: the actions to run in a guest, and the resulting config."""

import glob
import posixpath
from collections import ChainMap
from dataclasses import dataclass, field, replace

from spacebox.host.arch import Arch
from spacebox.images.actions import Action, Gather, Mount, Place, Run
from spacebox.images.templates import ROOT, Config, Service
from spacebox.model.errors import BuildError, InvalidRequestError
from spacebox.model.sandbox.commands import Command
from spacebox.model.templates import recipe
from spacebox.model.templates.builds import DEFAULT_PATH, platform_variables
from spacebox.util import file_modes, path_patterns, shell_words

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


@dataclass
class Plan:
    config: Config
    args: dict[str, str]
    # Each action has the label of its step.
    actions: list[tuple[str, Action]] = field(default_factory=list)


class Planner:
    def __init__(self, config: Config, args: dict[str, str], arch: Arch, syntax: str) -> None:
        self._docker = syntax == "dockerfile"
        # A Dockerfile's translation has put the base's ONBUILD instructions among its steps.
        self._plan = Plan(replace(config, onbuild=None) if self._docker else config, dict(args))
        self._predefined = platform_variables(f"linux/{arch.debian}")
        # The variables as they stand before the current step.
        self._variables = self._predefined | config.env | args

    def plan(self, steps: list[recipe.Step]) -> Plan:
        """Plan the steps. This may take a second or two, so call it on a thread."""
        for step in steps:
            try:
                if action := self._plan_step(step):
                    self._plan.actions.append((step.describe(), action))
                self._variables = self._predefined | self._plan.config.env | self._plan.args
                _check_size(self._variables)
            except InvalidRequestError as error:
                raise BuildError(f"{step.describe()}: {error.message}") from None
        return self._plan

    def _plan_step(self, step: recipe.Step) -> Action | None:
        config = self._plan.config
        if step.run:
            user = step.run.user or (config.user if self._docker else ROOT)
            return replace(
                self._run(self._argv(step.run.command), user),
                mounts=tuple(map(self._mount, step.run.mounts)),
                offline=step.run.network == "none",
                cacheable=step.run.cache,
            )
        if install := step.package_install:
            user = config.user if install.manager == "npm" else ROOT
            return self._run([*_INSTALLERS[install.manager], *install.packages], user)
        if step.playwright_install:
            self._set(env=config.env | _PLAYWRIGHT_ENV)
            self._variables = self._variables | _PLAYWRIGHT_ENV
            argv = ["playwright", "install", "--with-deps", *step.playwright_install.browsers]
            return self._run(argv, ROOT)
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
            for name in step.env.vars:  # As in BuildKit, the later of an ARG and an ENV wins.
                self._plan.args.pop(name, None)
        elif step.arg:
            self._plan.args[step.arg.name] = self._expand(step.arg.value)
        elif step.user:
            self._set(user=self._expand(step.user) or ROOT)
        elif step.shell:
            self._set(shell=step.shell)
        elif step.entrypoint is not None:
            self._set(entrypoint=step.entrypoint or None)
        elif step.onbuild:
            self._set(onbuild=[*(config.onbuild or ()), step.onbuild])
        elif step.set_runtime:
            self._set(service=self._service(step.set_runtime, config.service))
        else:
            self._set(service=None)

    def _service(self, new: recipe.SetRuntime, old: Service | None) -> Service | None:
        """Inherit each field that is not given, as Docker does with CMD and HEALTHCHECK."""
        old = old or Service(None, None, recipe.READY_SECONDS, None)
        start = self._argv(new.command) if new.command else old.command
        if start and new.command and new.after_entrypoint:
            start = [*(self._plan.config.entrypoint or ()), *start]
        optional = new.optional if new.command else old.optional
        ready = self._argv(new.ready_command) if new.ready_command else old.ready_command
        ready = None if new.no_ready_check else ready
        seconds = new.ready_timeout_seconds or old.ready_timeout_seconds
        service = Service(start, ready, seconds, new.user or old.user, optional)
        return service if start or ready else None

    def _set(self, **changes: object) -> None:
        self._plan.config = replace(self._plan.config, **changes)  # type: ignore[arg-type]

    def _expand(self, word: str) -> str:
        if not self._docker:
            return word
        return shell_words.expand(word, ChainMap(self._variables, {"PATH": DEFAULT_PATH}))

    def _path(self, word: str) -> str:
        path = posixpath.join(self._plan.config.workdir or "/", self._expand(word))
        is_directory = posixpath.basename(path) in ("", ".", "..")
        path = "/" + posixpath.normpath(path).lstrip("/")
        return posixpath.join(path, "") if is_directory else path

    def _argv(self, script: str | list[str]) -> list[str]:
        shell = self._plan.config.shell or ["/bin/sh", "-c"]
        return [*shell, script] if isinstance(script, str) else script

    def _run(self, argv: list[str], user: str) -> Run:
        return Run(Command(argv, self._plan.config.workdir, self._variables, user))

    def _mount(self, mount: recipe.Mount) -> Mount:
        content = None
        if mount.from_stage is not None:
            source = glob.escape(self._expand(mount.source))
            content = Place("", gather=Gather(mount.from_stage, (source,)))
        elif mount.archive_sha256:
            content = Place("", archive=mount.archive_sha256, single_file=mount.single_file)
        target = self._path(mount.target).rstrip("/") if mount.target else None
        if target == "":
            raise InvalidRequestError("a mount's target can't be /")
        same = {"type", "read_only", "id", "mode", "uid", "gid", "size_bytes", "env", "required"}
        return Mount(target=target, content=content, **mount.model_dump(include=same))

    def _place(self, copy: recipe.Copy) -> Place:
        mode = self._expand(copy.mode) if copy.mode else None
        if mode:
            file_modes.check(mode)
        dest, is_bytes = self._path(copy.dest), copy.archive_sha256 is None and not copy.sources
        if is_bytes and dest.endswith("/"):
            raise InvalidRequestError("dest must name the file")
        owner = self._expand(copy.owner) if copy.owner else None
        return Place(
            dest=dest,
            owner=self._plan.config.user if owner == recipe.CURRENT_USER else owner,
            chmod=mode or None,
            single_file=copy.single_file,
            inline_base64=copy.inline_bytes_base64,
            blob=copy.blob_sha256,
            archive=copy.archive_sha256,
            gather=None if copy.from_stage is None else self._gather(copy.from_stage, copy),
            below=copy.below,
        )

    def _gather(self, stage: int, copy: recipe.Copy) -> Gather:
        sources = tuple(map(self._expand, copy.sources))
        if copy.parents:
            sources = tuple("/./".join(path_patterns.split_at_pivot(each)) for each in sources)
        rules = (path_patterns.parse_rule(self._expand(each)) for each in copy.exclude)
        exclude = tuple((path_patterns.path_pattern(text).pattern, kept) for text, kept in rules)
        return Gather(stage, sources, copy.parents, exclude)


def _check_size(variables: dict[str, str]) -> None:
    size = sum(map(len, variables)) + sum(map(len, variables.values()))
    if len(variables) > _MAX_VARIABLES or size > _MAX_ENV_BYTES:
        message = f"there may be {_MAX_VARIABLES} variables, of {_MAX_ENV_BYTES} bytes in all"
        raise InvalidRequestError(message)
