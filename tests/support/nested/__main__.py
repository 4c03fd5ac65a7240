"""Usage: python -m tests.support.nested firecracker|qemu [PYTEST ARGUMENTS]"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from spacebox.config import loader
from spacebox.host import programs
from spacebox.node.host_assets import AssetBuilder
from tests.support.nested import host

# Everything takes many times longer there.
PATIENT = {
    "SPACEBOX_TRIAL_BOOT_TIMEOUT_SECONDS": "300",
    "SPACEBOX_BOOT_TIMEOUT_SECONDS": "300",
    "SPACEBOX_AGENT_TIMEOUT_SECONDS": "120",
}

ELF_X86_64 = b"\x3e\0"
SUITES = {
    "firecracker": ["tests/contract", "tests/integration/runtime/firecracker/test_api.py"],
    "qemu": ["tests/contract", "tests/integration/runtime/firecracker/test_getting_it.py"],
}


def main(runtime, *arguments):
    pytest = ["-m", "pytest", f"--expect-runtime={runtime}/kvm", *arguments]
    if not any(each.startswith("tests/") for each in arguments[:1]):
        pytest += SUITES[runtime]
    # Firecracker must be the server's own choice. QEMU has to be asked for.
    env = {"SPACEBOX_RUNTIME": "qemu"} if runtime == "qemu" else {}
    if AssetBuilder(*loader.load()).build().runtime.accelerator == "kvm":
        return subprocess.run([sys.executable, *pytest], env=os.environ | env).returncode
    binary = None
    if runtime == "firecracker":
        named = os.environ.get("X86_64_FIRECRACKER") or os.environ.get("SPACEBOX_FIRECRACKER")
        binary = programs.find(named or "firecracker")
        if binary is None or Path(binary).read_bytes()[18:20] != ELF_X86_64:
            return "No x86_64 Firecracker to test: put one on PATH, or set X86_64_FIRECRACKER."
    options = ["-v", "--color=no", "-p", "no:cacheprovider", "--timeout=900"]
    options.append("--no-warm-pool")  # Refilling it would take the one CPU from the tests.
    templates = ["docker"] if "docker" in arguments else []  # As in `-m docker`.
    return host.run(shlex.join(["python3", *pytest, *options]), env | PATIENT, binary, templates)


sys.exit(main(*sys.argv[1:]))
