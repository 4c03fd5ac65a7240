"""The options that several commands share, and their access to the SDK."""

import functools
import inspect
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spacebox.config import units
from spacebox.model.errors import InvalidRequestError
from spacebox.util.terminal import say

if TYPE_CHECKING:
    from spacebox import Credential, Sandbox

_VOLUME = re.compile(r"(?P<name>[^:]+):(?P<path>/[^:]*)(:(?P<mode>rw|ro|cow))?")


def mebibytes(size: str) -> int:
    try:
        return units.whole_mebibytes(size)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


SandboxId = Annotated[str, typer.Argument(metavar="SANDBOX")]
SandboxIds = Annotated[list[str], typer.Argument(metavar="SANDBOX...")]
Template = Annotated[str | None, typer.Option(help="The template to start from [default: seed].")]
Snapshot = Annotated[
    str | None, typer.Option(metavar="ID", help="A snapshot to start from instead.")
]
Vcpu = Annotated[int | None, typer.Option(help="Virtual CPUs.")]
Memory = Annotated[
    int | None,
    typer.Option(metavar="SIZE", parser=mebibytes, help="Memory: MiB, or as in 512M or 2GiB."),
]
Disk = Annotated[
    int | None, typer.Option(metavar="SIZE", parser=mebibytes, help="Writable disk, likewise.")
]
Env = Annotated[
    list[str] | None,
    typer.Option("--env", "-e", metavar="NAME[=VALUE]", help="Set a variable, or pass one on."),
]
Workdir = Annotated[str | None, typer.Option("--workdir", "-w", help="The working directory.")]
User = Annotated[str | None, typer.Option("--user", "-u", help="The guest's user.")]
Allow = Annotated[
    list[str] | None,
    typer.Option(
        metavar="DESTINATION",
        help="Allow HOST, *.HOST, HOST:PORT, tcp://HOST:PORT, 'GET https://HOST/PATH', an address, "
        "a CIDR range, @PROFILE, or '*' for the whole internet.",
    ),
]
Deny = Annotated[
    list[str] | None, typer.Option(metavar="DESTINATION", help="Deny this, whatever is allowed.")
]
Secret = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME@HOST[=ID]",
        help="Give the guest a placeholder in NAME, which becomes your own NAME, or the stored "
        "secret ID, in requests to HOST.",
    ),
]
WithMetadata = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="Only those with all of these.")
]
InState = Annotated[list[str] | None, typer.Option(help="Only those in any of these states.")]
PolicyFile = Annotated[
    str | None, typer.Option(metavar="FILE", help="A network policy, in TOML or JSON.")
]


@dataclass(frozen=True, kw_only=True)
class CreateOptions:
    """The sandbox options that `run`, `create` and `mcp` share. Each field is a flag."""

    image: Annotated[
        str | None, typer.Option(metavar="REFERENCE", help="An image to start from instead.")
    ] = None
    pull: Annotated[
        bool, typer.Option("--pull", help="Check the image's tag, however recently it was.")
    ] = False
    vcpu: Vcpu = None
    memory: Memory = None
    disk: Disk = None
    volume: Annotated[
        list[str] | None,
        typer.Option(
            "--volume",
            "-v",
            metavar="NAME:PATH[:MODE]",
            help="Mount a volume: rw by default, ro, or cow for a private writable layer.",
        ),
    ] = None
    require_kvm: Annotated[
        bool, typer.Option("--require-kvm", help="Fail rather than be emulated.")
    ] = False
    allow: Allow = None
    deny: Deny = None
    secret: Secret = None
    network_policy: PolicyFile = None

    def sdk_arguments(self) -> dict[str, Any]:
        """Return these options as keyword arguments for `Sandbox.create`."""
        return {
            "image": self.image,
            "pull": self.pull,
            "on_progress": say,
            "vcpu": self.vcpu,
            "memory_mib": self.memory,
            "disk_mib": self.disk,
            "volumes": volumes_from(self.volume),
            "require_isolation": "hardware" if self.require_kvm else None,
            "allow": self.allow or (),
            "deny": self.deny or (),
            "secrets": secrets_from(self.secret),
            "network_policy": self.network_policy,
        }


def with_create_options(command: Callable[..., None]) -> Callable[..., None]:
    """Expand a command's `create_options` parameter into one flag for each field.

    Typer has no option groups: it reads a command's flags from its signature.
    """
    flags = inspect.signature(CreateOptions).parameters
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        parameters += flags.values() if name == "create_options" else [parameter]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        create_options = CreateOptions(**{name: arguments.pop(name) for name in flags})
        command(create_options=create_options, **arguments)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper


def metadata_from(flags: list[str] | None) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for flag in flags or []:
        key, equals, value = flag.partition("=")
        if not (key and equals) or key in pairs:
            raise InvalidRequestError(f"--metadata {flag}: write KEY=VALUE, once for each key")
        pairs[key] = value
    return pairs


def volumes_from(flags: list[str] | None) -> dict[str, tuple[str, str]]:
    mounts: dict[str, tuple[str, str]] = {}
    for flag in flags or []:
        if flag.startswith(("/", ".", "~")):
            raise InvalidRequestError(
                f"--volume {flag}: a folder of this machine can't be mounted. Use --copy, or put "
                "it in a volume with `spacebox cp FOLDER volume://NAME`"
            )
        if not (match := _VOLUME.fullmatch(flag)):
            message = "write NAME:/PATH, and perhaps :rw, :ro or :cow after it"
            raise InvalidRequestError(f"--volume {flag}: {message}")
        if match["path"] in mounts:
            raise InvalidRequestError(f"--volume {flag}: another volume is mounted there")
        mounts[match["path"]] = match["name"], match["mode"] or "rw"
    return mounts


def seconds(duration: str | None) -> float | None:
    if duration is None:
        return None
    try:
        return units.seconds(duration)
    except ValueError as error:
        raise InvalidRequestError(str(error)) from None


def variables_from(settings: list[str] | None, flag: str = "--env") -> dict[str, str]:
    variables = {}
    for setting in settings or []:
        name, equals, value = setting.partition("=")
        if not equals and name not in os.environ:
            raise InvalidRequestError(f"{flag} {name}: there is no such variable here")
        variables[name] = value if equals else os.environ[name]
    return variables


def sandbox_class() -> "type[Sandbox]":
    from spacebox import Sandbox

    announce_local_server()
    return Sandbox


def announce_local_server() -> None:
    """Start the local server here rather than in the SDK, so that the user is told."""
    from spacebox.client.transport import local
    from spacebox.config.paths import Paths

    paths = Paths.from_environment(os.environ)
    if not os.environ.get("SPACE_API_URL") and sys.stderr.isatty() and not local.find(paths):
        say(f"starting a local server, which exits when idle (log: {paths.server_log})")
        for notice in local.ensure(paths).notices:
            say(notice)


def secrets_from(flags: list[str] | None) -> "dict[str, str | Credential]":
    from spacebox import Credential

    found: dict[str, str | Credential] = {}
    for flag in flags or []:
        key, _, stored = flag.partition("=")
        name, at, _ = key.partition("@")
        if not at:  # Don't echo the flag: what follows its = may be the secret itself.
            raise InvalidRequestError(
                "--secret takes NAME@HOST, with the value in the variable NAME"
            )
        if not stored and not os.environ.get(name):
            raise InvalidRequestError(f"--secret {key}: there is no variable {name} here")
        found[key] = Credential.connect(stored) if stored else os.environ[name].strip()
    return found
