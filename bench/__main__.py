"""Run with `make bench`. Each part starts a private server."""

import argparse
import tempfile
from pathlib import Path

from bench import cluster, code, commands, e2b, egress, lasting, workspaces

PARTS = {
    "cluster": cluster.run,
    "code": code.run,
    "commands": commands.run,
    "e2b": e2b.run,
    "egress": egress.run,
    "lasting": lasting.run,
    "workspaces": workspaces.run,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", choices=PARTS)
parser.add_argument("--quick", action="store_true", help="leave out what moves gibibytes")
options = parser.parse_args()
for name in [options.only] if options.only else PARTS:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        PARTS[name](Path(scratch), options.quick)
    print()
