"""Allows user namespaces where AppArmor restricts them, as on Ubuntu since 24.04.

bubblewrap, mmdebstrap and our own Python all create them. A profile for those programs would lift
the restriction for every user. So our profile attaches to a launcher that only chosen users may
run, and every program started through it inherits the profile.
"""

import os
from pathlib import Path

NAME = "spacebox"
SWITCH = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
LAUNCHER = Path("/usr/local/libexec/spacebox-userns")
LAUNCHER_TEXT = """#!/bin/sh
# Runs a program under the AppArmor profile spacebox. `getfacl` on this file says who may.
exec "$@"
"""
PROFILE = Path("/etc/apparmor.d", NAME)
PROFILE_TEXT = f"""# From `spacebox setup --user`. It allows user namespaces, and confines nothing.
abi <abi/4.0>,

profile {NAME} {LAUNCHER} flags=(unconfined) {{
  userns,

  include if exists <local/{NAME}>
}}
"""


def restricts() -> bool:
    return _read(SWITCH).strip() == "1"


def is_loaded() -> bool:
    """Whether our profile is loaded. Only root can read the list."""
    profiles = _read(Path("/sys/kernel/security/apparmor/profiles")).splitlines()
    return any(line.startswith(f"{NAME} (") for line in profiles)


def command_prefix() -> list[str]:
    """Return the prefix that runs a command under our profile, if that is needed and allowed."""
    return [str(LAUNCHER)] if restricts() and os.access(LAUNCHER, os.X_OK) else []


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
