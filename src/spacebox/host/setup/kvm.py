"""Checks whether this process may open /dev/kvm. It does not check that KVM works."""

import errno
import grp
import os
import pwd
from contextlib import suppress
from pathlib import Path

from spacebox.host.setup import requirements

DEVICE = Path("/dev/kvm")


def obstacle(device: Path = DEVICE) -> tuple[str, str] | None:
    """Return why we may not open the device, and the fix."""
    try:
        os.close(os.open(device, os.O_RDWR))
    except OSError as error:
        if error.errno == errno.EPERM:  # The device cgroup denies it, whatever its mode.
            return f"this container or service may not open {device}", "allow it that device"
        if error.errno == errno.EACCES:
            fix = requirements.setup_for_this_user()
            if _joined_since_login(device.stat().st_gid):
                fix = "log in again: this session is older than the user's place in its group"
            return f"this user may not open {device}", fix
    return None


def _joined_since_login(gid: int) -> bool:
    with suppress(KeyError):
        is_member = pwd.getpwuid(os.geteuid()).pw_name in grp.getgrgid(gid).gr_mem
        return is_member and gid not in os.getgroups()
    return False
