"""What a program pays before its first request."""

import os
import subprocess
import sys
from functools import partial

from bench.commands import in_turns
from bench.report import at_most, compare
from spacebox.cli.bench.measurements import milliseconds

PROGRAMS = (
    ["-c", "import httpx"],
    ["-c", "from spacebox import Sandbox"],
    ["-m", "spacebox", "--help"],
)


def run(scratch, quick):
    # Both sides get bytecode, as an installed package has, whatever the environment says.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(scratch)}

    def python(arguments):
        return milliseconds(partial(subprocess.check_output, [sys.executable, *arguments], env=env))

    httpx, sdk, cli = in_turns(20, *(partial(python, each) for each in PROGRAMS))
    compare("`from spacebox import Sandbox`", sdk, "`import httpx`", httpx, at_most(1.5))
    compare("`spacebox --help`", cli, "`import httpx`", httpx, at_most(2))
