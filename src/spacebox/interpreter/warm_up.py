"""Runs in the default kernel before the base snapshot, so that no sandbox waits for imports."""

import gc
import importlib
import sys
from contextlib import suppress

from IPython import get_ipython

_LIBRARIES = (
    *("numpy.random", "pandas", "matplotlib.pyplot", "e2b_charts", "scipy.stats", "seaborn"),
    *("sklearn.linear_model", "sklearn.model_selection", "openpyxl"),
)


def run() -> None:
    # A derived template may have removed or broken any of them.
    for name in _LIBRARIES:
        with suppress(Exception):
            importlib.import_module(name)
    for exercise in (_table, _figure, _traceback):
        with suppress(Exception):
            exercise()
    gc.collect()
    gc.freeze()  # A collection would write to the memory pages that clones share.


def _table() -> None:
    import pandas

    get_ipython().display_formatter.format(pandas.DataFrame({"a": [1.0, 2.0]}).describe())


def _figure() -> None:
    from matplotlib import pyplot

    pyplot.plot([1, 2])
    pyplot.title("title")
    pyplot.show()


def _traceback() -> None:
    try:
        raise ValueError
    except ValueError:
        get_ipython().InteractiveTB.structured_traceback(*sys.exc_info(), tb_offset=0)
