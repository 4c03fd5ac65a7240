"""A new sandbox's first `run_code`, beside starting the same kernel in one that runs already."""

import time

from bench.report import at_most, compare
from tests.support.home import Home

TEMPLATE = "code-interpreter"
CASES = {
    "6 * 7": "6 * 7",
    "a table": "import pandas; pandas.DataFrame({'a': [1, 2]}).describe()",
}


def run(scratch, quick):
    home = Home(scratch / "code").start()
    try:
        for name, code in CASES.items():
            # The first pair is left out: it may build the template, and fills the page cache.
            with home.create(template=TEMPLATE) as running:
                pairs = [(restored(home, code), started(running, code)) for _ in range(8)]
            ours, floor = zip(*pairs[1:], strict=True)
            compare(
                f"Create and a first `run_code`: {name}", ours, "A new kernel", floor, at_most(0.2)
            )
    finally:
        home.close()


def restored(home, code):
    began = time.perf_counter()
    with home.create(template=TEMPLATE) as box:
        assert box.run_code(code).text
        return (time.perf_counter() - began) * 1000


def started(box, code):
    began = time.perf_counter()
    context = box.contexts.create()
    assert box.run_code(code, context=context).text
    seconds = time.perf_counter() - began
    box.contexts.delete(context)
    return seconds * 1000
