"""Run with `make bench`, as root. Each part starts a private server."""

import argparse
import importlib
import os
import sys
import tempfile
import traceback
from pathlib import Path

from bench import report
from bench.floor import asset_builder
from tests.support.home import Home

PARTS = (
    *("commands", "transfers", "crowds", "startup", "lasting"),
    *("egress", "workspaces", "images", "volumes", "e2b", "code", "cluster"),
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", choices=PARTS, nargs="+")
parser.add_argument("--quick", action="store_true", help="smaller crowds and transfers")
options = parser.parse_args()
if os.geteuid() != 0:
    sys.exit("The peers and the gateway run in network namespaces, so this needs root.")
os.environ["SPACEBOX_RUNTIME"] = "qemu"  # The floor knows how to start only that bare.
Home.default_settings = {"warm_pool_size": 0}  # The rows that measure a pool make their own.
with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
    runtime = asset_builder(Home(Path(scratch, "home"))).build().runtime
failed = []
for name in options.only or PARTS:
    try:
        with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
            importlib.import_module(f"bench.{name}").run(Path(scratch), options.quick)
    except Exception:  # The other parts' rows are still worth having.
        traceback.print_exc()
        failed.append(name)
report.print_table(runtime)
if failed:
    sys.exit(f"Rows are missing, because these parts failed: {', '.join(failed)}")
