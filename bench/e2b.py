"""One command through E2B's SDK, beside the same command through ours."""

from e2b import Sandbox

from bench.report import row, timed, verdict
from tests.support import Home

SCRIPT = "echo hi"
AS_E2B_RUNS_IT = ["/bin/bash", "-l", "-c", SCRIPT]


def run(scratch, quick):
    home = Home(scratch / "e2b").start()
    where = {"api_url": home.url, "sandbox_url": home.url, "domain": "localhost"}
    try:
        sandbox = Sandbox.create("seed", allow_internet_access=False, api_key=home.token, **where)
        box, theirs, ours = home.connect(sandbox.sandbox_id), [], []
        for _ in range(110):
            theirs.append(timed(lambda: sandbox.commands.run(SCRIPT)))
            ours.append(timed(lambda: box.run(AS_E2B_RUNS_IT).check()))
        ratio = row("a command, E2B's SDK", theirs[10:]) / row("the same, our SDK", ours[10:])
        verdict(ratio, "at most 1.3")
    finally:
        home.close()
