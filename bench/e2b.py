"""One command through E2B's SDK, beside the same command through ours."""

from e2b import Sandbox

from bench.commands import in_turns
from bench.report import at_most, compare
from spacebox.cli.bench.measurements import milliseconds
from tests.support.home import Home

SCRIPT = "echo hi"
AS_E2B_RUNS_IT = ["/bin/bash", "-l", "-c", SCRIPT]


def run(scratch, quick):
    home = Home(scratch / "e2b").start()
    where = {"api_url": home.url, "sandbox_url": home.url, "domain": "localhost"}
    try:
        sandbox = Sandbox.create("seed", allow_internet_access=False, api_key=home.token, **where)
        box = home.connect(sandbox.sandbox_id)
        theirs, ours = in_turns(
            100,
            lambda: milliseconds(lambda: sandbox.commands.run(SCRIPT)),
            lambda: milliseconds(lambda: box.run(AS_E2B_RUNS_IT).check()),
        )
        compare("A warm command through E2B's SDK", theirs, "Our SDK", ours, at_most(1.3))
    finally:
        home.close()
