"""Enters the AppArmor profile and the delegated cgroups that `setup --user` prepared."""

import os
import sys

from spacebox.host.setup import apparmor, systemd

_ENTERED = "_SPACEBOX_ENTERED"


def reexec() -> None:
    """Re-execute this command inside them, with the same pid. Does nothing if there are none."""
    if os.environ.pop(_ENTERED, None):
        return
    if prefix := [*systemd.delegation_prefix(), *apparmor.command_prefix()]:
        os.execve(
            prefix[0], [*prefix, sys.executable, *sys.orig_argv[1:]], os.environ | {_ENTERED: "1"}
        )
