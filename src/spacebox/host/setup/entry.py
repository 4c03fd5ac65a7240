"""Takes up what `setup --user` has granted: the AppArmor profile and the delegated cgroups."""

import os
import sys

from spacebox.host.setup import apparmor, systemd

_ENTERED = "_SPACEBOX_ENTERED"


def reexec() -> None:
    """Start this command again under them, with the same pid. Elsewhere this does nothing."""
    if os.environ.pop(_ENTERED, None):
        return
    if way := [*systemd.delegation_prefix(), *apparmor.command_prefix()]:
        os.execve(way[0], [*way, sys.executable, *sys.orig_argv[1:]], os.environ | {_ENTERED: "1"})
