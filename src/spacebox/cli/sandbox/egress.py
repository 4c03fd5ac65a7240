"""Commands for a sandbox's network policy and its traffic."""

import json
import shlex
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from spacebox.cli.options import (
    Allow,
    Deny,
    PolicyFile,
    SandboxId,
    Secret,
    sandbox_class,
    secrets_from,
)
from spacebox.model.errors import InvalidRequestError
from spacebox.util.terminal import printable, say

if TYPE_CHECKING:
    from spacebox import EgressEvent, EgressSummary

app = typer.Typer(help="See and change what a sandbox may reach.", no_args_is_help=True)

_MAX_LISTED = 20


@app.command()
def log(
    sandbox: SandboxId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for more.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each.")] = False,
) -> None:
    """Show the gateway's latest decisions."""
    network = sandbox_class().connect(sandbox).network
    for event in network.follow() if follow else network.events():
        text = json.dumps(asdict(event), default=datetime.isoformat) if as_json else _line(event)
        print(text, flush=True)


@app.command()
def show(sandbox: SandboxId) -> None:
    """Print the policy, as --network-policy reads it."""
    print(json.dumps(sandbox_class().connect(sandbox).network.policy(), indent=2))


@app.command("set")
def set_policy(
    sandbox: SandboxId,
    allow: Allow = None,
    deny: Deny = None,
    secret: Secret = None,
    network_policy: PolicyFile = None,
) -> None:
    """Replace the whole policy, for open connections too. With no option it denies everything."""
    network = sandbox_class().connect(sandbox).network
    network.set(network_policy, allow=allow or (), deny=deny or (), secrets=secrets_from(secret))


@app.command()
def add(sandbox: SandboxId, allow: Allow = None, deny: Deny = None, secret: Secret = None) -> None:
    """Add to the policy. What others change at the same time is kept."""
    if not (allow or deny or secret):
        raise InvalidRequestError("say what to add, with --allow, --deny or --secret")
    network = sandbox_class().connect(sandbox).network
    network.add(allow=allow or (), deny=deny or (), secrets=secrets_from(secret))


@app.command()
def suggest(
    sandbox: SandboxId,
    denied: Annotated[bool, typer.Option("--denied", help="Cover what was denied too.")] = False,
) -> None:
    """Print the narrowest policy that covers what the sandbox did."""
    network = sandbox_class().connect(sandbox).network
    print(json.dumps(network.suggest(denied=denied), indent=2))
    summary = network.summary()
    if not denied and (left_out := _allow_rules(summary)):
        say(f"--denied would add what the sandbox only tried: {' '.join(left_out[:_MAX_LISTED])}")
    if not summary.complete:
        say("the sandbox tried more destinations than are kept, so some are missing")


def report_denials(summary: "EgressSummary") -> None:
    denied = [each for each in summary.destinations if each.verdict == "denied"]
    # Skip a DNS lookup if the connection that followed it is reported.
    connected = {each.host for each in denied if each.port}
    denied = [each for each in denied if each.port or (each.allow and each.host not in connected)]
    lines = list(dict.fromkeys(each.message or each.host for each in denied))
    for line in lines[:_MAX_LISTED]:
        say(line)
    if len(lines) > _MAX_LISTED:
        say(f"and {len(lines) - _MAX_LISTED} more were denied")
    if rules := _allow_rules(summary):
        say("to allow: " + " ".join(f"--allow {shlex.quote(each)}" for each in rules[:_MAX_LISTED]))


def _allow_rules(summary: "EgressSummary") -> list[str]:
    connected = {each.host for each in summary.destinations if each.port}
    wanted = (d.allow for d in summary.destinations if d.port or d.host not in connected)
    return list(dict.fromkeys(filter(None, wanted)))


def _line(event: "EgressEvent") -> str:
    where = event.host + (f":{event.port}" if event.port else "") + (event.path or "")
    why = event.message or " ".join(filter(None, [event.rule, *event.credentials]))
    time = event.created_at.astimezone().strftime("%H:%M:%S")
    return printable(
        f"{time} {event.verdict:<7} {event.protocol:<5} {event.method or '-'} {where}  {why}"
    )
