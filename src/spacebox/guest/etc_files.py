"""The files in /etc that a sandbox has, and a build's steps do not."""

import os
from contextlib import suppress

from .small_files import overwrite, read

# A command that is given a PATH gets a copy of it in this variable.
PATH_COPY = "SPACEBOX_PATH"
PROFILE_SCRIPT = "/etc/profile.d/00-spacebox-path.sh"

_RESTORE_PATH = f"""\
# If /etc/profile has replaced the PATH of the image, the sandbox or the command, this puts it back.
case $PATH in *"${{{PATH_COPY}-}}"*) ;; *) export PATH="${PATH_COPY}" ;; esac
""".encode()


def add() -> None:
    # A full disk or an odd image must not keep the sandbox from starting.
    with suppress(OSError):
        os.symlink("/proc/mounts", "/etc/mtab")
    with suppress(OSError):
        if read(PROFILE_SCRIPT) != _RESTORE_PATH:
            overwrite(PROFILE_SCRIPT, _RESTORE_PATH)
