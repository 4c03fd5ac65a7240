"""`spacebox setup --user`: lists the changes that need root, asks, and applies them."""

import os
import pwd
import sys

import typer

from spacebox.host.setup import requirements
from spacebox.host.setup.user_setup import Plan
from spacebox.model.errors import HostError, InvalidRequestError
from spacebox.node.host_assets import host_arch
from spacebox.util.terminal import say


def prepare_for(name: str, *, yes: bool, dry_run: bool) -> None:
    try:
        user = pwd.getpwnam(name)
    except KeyError:
        raise InvalidRequestError(f"--user: there is no user {name!r} on this host") from None
    if os.geteuid() != 0:
        raise HostError(f"--user changes the host, and needs root: {requirements.setup_for(name)}")
    plan = Plan(user, host_arch())
    for change in plan.changes:
        print(change, end="\n\n", flush=True)
    for limit in plan.limits:
        say(limit)
    if not plan.changes:
        say(f"there is nothing to change for {name}")
        return
    if dry_run:
        say("nothing was changed")
        return
    if not yes and not sys.stdin.isatty():
        raise HostError("nothing was changed: there is no terminal to ask on, so pass --yes")
    if not yes and not typer.confirm("Make these changes?", err=True):
        raise HostError("nothing was changed")
    for change in plan.changes:
        try:
            change.apply()
        except HostError as error:
            raise HostError(f"{change.purpose}: {error.message}") from None
    say(f"done. Next, as {name}: spacebox setup")
