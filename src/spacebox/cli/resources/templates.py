"""Commands for templates."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from spacebox.cli.options import (
    Allow,
    Deny,
    Disk,
    Memory,
    PolicyFile,
    Vcpu,
    announce_local_server,
    mebibytes,
    secrets_from,
    variables_from,
)
from spacebox.cli.output import JsonFlag, print_json, print_table
from spacebox.cli.resources import build_secrets
from spacebox.model.errors import InvalidRequestError
from spacebox.util.terminal import printable, say

if TYPE_CHECKING:
    from spacebox import Template

app = typer.Typer(help="Build and manage what sandboxes start from.", no_args_is_help=True)

Reference = Annotated[str, typer.Argument(metavar="NAME[:TAG|@DIGEST]")]
Name = Annotated[str, typer.Argument(metavar="NAME[:TAG]")]
Tags = Annotated[list[str] | None, typer.Option("--tag", "-t", help="Default: latest.")]
Start = Annotated[
    str | None,
    typer.Option(metavar="COMMAND", help="What sandboxes are born running. Default: CMD."),
]
NoStart = Annotated[bool, typer.Option("--no-start", help="Start nothing.")]
Ready = Annotated[
    str | None,
    typer.Option(metavar="COMMAND", help="Succeeds once that is ready. Default: HEALTHCHECK."),
]
ReadyTimeout = Annotated[float | None, typer.Option(metavar="SECONDS")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no log.")]


@app.command()
def build(
    name: Name,
    context: Annotated[str | None, typer.Argument(help="The directory that COPY reads.")] = None,
    file: Annotated[
        str | None, typer.Option("--file", "-f", help="Default: CONTEXT/Dockerfile.")
    ] = None,
    image: Annotated[str | None, typer.Option(help="A registry's image, instead.")] = None,
    archive: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="An OCI layout or `docker save` file, instead."),
    ] = None,
    recipe: Annotated[
        str | None, typer.Option(metavar="FILE", help="A recipe in JSON or TOML, instead.")
    ] = None,
    build_arg: Annotated[list[str] | None, typer.Option(metavar="NAME[=VALUE]")] = None,
    target: Annotated[str | None, typer.Option(metavar="STAGE", help="Stop at this stage.")] = None,
    tag: Tags = None,
    start: Start = None,
    no_start: NoStart = False,
    ready: Ready = None,
    ready_timeout: ReadyTimeout = None,
    vcpu: Vcpu = None,
    memory: Memory = None,
    disk: Disk = None,
    build_vcpu: Annotated[int | None, typer.Option(help="For the build's own VM.")] = None,
    build_memory: Annotated[
        int | None, typer.Option(metavar="SIZE", parser=mebibytes, help="For the build's own VM.")
    ] = None,
    allow: Allow = None,
    deny: Deny = None,
    secret: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME@HOST[=ID] | id=ID[,src=FILE|,env=NAME]",
            help="A secret that the gateway adds to requests to HOST, as for a sandbox. Or, as for "
            "docker build, one for RUN --mount=type=secret.",
        ),
    ] = None,
    network_policy: PolicyFile = None,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Run every step again.")] = False,
    quiet: Quiet = False,
) -> None:
    """Build a release of a template, and print its reference.

    The shape is the default for its sandboxes. The network options are for the build's steps.
    """
    mounted = [each for each in secret or () if build_secrets.is_for_a_mount(each)]
    release = _templates().build(
        name,
        context,
        dockerfile=file,
        image=image,
        archive=archive,
        recipe=recipe,
        build_args=variables_from(build_arg, "--build-arg"),
        target=target,
        tags=tag or (),
        start=_start_option(start, no_start),
        ready=ready,
        ready_timeout=ready_timeout,
        vcpu=vcpu,
        memory_mib=memory,
        disk_mib=disk,
        build_vcpu=build_vcpu,
        build_memory_mib=build_memory,
        allow=allow or (),
        deny=deny or (),
        secrets=secrets_from([each for each in secret or () if each not in mounted]),
        build_secrets=dict(map(build_secrets.parse, mounted)),
        network_policy=network_policy,
        force=no_cache,
        on_log=None if quiet else _print_log,
    )
    print(f"{name.partition(':')[0]}@{release.content_hash}")


@app.command()
def commit(
    source: Annotated[str, typer.Argument(metavar="SANDBOX|SNAPSHOT")],
    name: Name,
    tag: Tags = None,
    start: Start = None,
    no_start: NoStart = False,
    ready: Ready = None,
    ready_timeout: ReadyTimeout = None,
    quiet: Quiet = False,
) -> None:
    """Make a release from the files of a sandbox or a snapshot, and print its reference."""
    release = _templates().commit(
        name,
        source,
        tags=tag or (),
        start=_start_option(start, no_start),
        ready=ready,
        ready_timeout=ready_timeout,
        on_log=None if quiet else _print_log,
    )
    print(f"{name.partition(':')[0]}@{release.content_hash}")


@app.command()
def ls(as_json: JsonFlag = False) -> None:
    """List templates and their releases."""
    found = _templates().list()
    if as_json:
        print_json(found)
        return
    rows: list[tuple[object, ...]] = []
    for template in found:
        for each in template.releases:
            size = f"{each.artifact_size_bytes / 2**20:.0f} MiB"
            rows.append(
                (template.name, ",".join(each.tags), each.content_hash[:19], size, each.built_at)
            )
        if not template.releases:
            rows.append((template.name, None, None, None, None))
    print_table(("NAME", "TAGS", "DIGEST", "SIZE", "BUILT"), rows)


@app.command("tag")
def add_tag(reference: Reference, tag: str) -> None:
    """Move a tag to a release."""
    _templates().tag(reference, tag)


@app.command()
def rm(references: Annotated[list[str], typer.Argument(metavar="NAME[:TAG|@DIGEST]...")]) -> None:
    """Delete whole templates, tags or releases. Their sandboxes carry on."""
    for reference in references:
        _templates().delete(reference)


@app.command()
def prune() -> None:
    """Delete the releases that have no tag, and the build cache."""
    say(f"deleted the build cache and {_templates().prune()} untagged releases")


def _start_option(start: str | None, no_start: bool) -> str | bool:
    if no_start and start:
        raise InvalidRequestError("--start and --no-start exclude each other")
    return start or not no_start


def _print_log(text: str) -> None:
    """Print a build's output without control characters, which could manipulate the terminal."""
    lines = text.replace("\r\n", "\n").replace("\r", "\n").expandtabs().split("\n")
    print("\n".join(map(printable, lines)), end="", file=sys.stderr, flush=True)


def _templates() -> "type[Template]":
    from spacebox import Template

    announce_local_server()
    return Template
