"""Advice that several checks give when they fail. No setting turns these guards off."""

_REINSTALL = "reinstall spacebox from a source that you trust, and report this if it fails again"

GATEWAY = f"allow no host to untrusted code for now; {_REINSTALL}"
SECRETS = f"give no secret to untrusted code, and rotate those that it has had; {_REINSTALL}"
JAIL = f"see that bwrap and setpriv on PATH are the distribution's own; if so, {_REINSTALL}"
GUESTS = f"see that the VMM is its maker's own build, with no wrapper; if so, {_REINSTALL}"
RECOVERY = f"run `spacebox doctor`, and look for a full disk or a lack of memory; else {_REINSTALL}"
