"""Adds to what IPython shows of a value: a table's data, a figure's chart, and JSON."""

import functools
import json
import os
import sys
from contextlib import suppress
from typing import Any

from IPython.display import display

MAX_CELLS = 100_000
MAX_POINTS = 20_000
MAX_JSON_CHARACTERS = 1024 * 1024


def install(shell: Any) -> None:
    original = shell.display_formatter.format

    def format_with_extras(value: Any, include: Any = None, exclude: Any = None) -> Any:
        bundle, metadata = original(value, include=include, exclude=exclude)
        if bundle and not include:
            with suppress(Exception):  # On any error, the usual formats are still shown.
                bundle |= _extra_formats(value)
        return bundle, metadata

    shell.display_formatter.format = format_with_extras
    with suppress(ImportError):
        _show_saved_images(shell)


def _extra_formats(value: Any) -> dict[str, Any]:
    if type(value) is str:
        return {"text/plain": value}
    if isinstance(value, dict | list) and len(value) <= MAX_CELLS:
        text = json.dumps(value, allow_nan=False)
        return {"application/json": json.loads(text)} if len(text) <= MAX_JSON_CHARACTERS else {}
    if _is_instance(value, "pandas", "DataFrame") and value.size <= MAX_CELLS:
        return {"application/vnd.spacebox.data+json": _columns(value)}
    if _is_instance(value, "matplotlib.figure", "Figure") and _count_points(value) <= MAX_POINTS:
        from e2b_charts import chart_figure_to_chart

        if chart := chart_figure_to_chart(value):
            described = json.dumps(chart.model_dump(), default=_to_json)
            parsed = json.loads(described, parse_constant=lambda _: None)
            return {"application/vnd.spacebox.chart+json": parsed}
    return {}


def _is_instance(value: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _columns(frame: Any) -> dict[str, Any]:
    options = {"date_format": "iso", "double_precision": 15, "default_handler": str}
    rows = json.loads(frame.to_json(orient="values", **options))
    return {str(name): [row[i] for row in rows] for i, name in enumerate(frame.columns)}


def _count_points(figure: Any) -> int:
    lines = (len(line.get_xydata()) for axes in figure.axes for line in axes.lines)
    dots = (len(each.get_offsets()) for axes in figure.axes for each in axes.collections)
    return sum(lines) + sum(dots)


def _to_json(value: Any) -> Any:
    if hasattr(value, "isoformat"):
        return value.isoformat()
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _show_saved_images(shell: Any) -> None:
    """Display the images that the user's own code saves to a path, but not those of libraries."""
    from PIL import Image

    original = Image.Image.save

    @functools.wraps(original)
    def save(image: Any, fp: Any, *args: Any, **options: Any) -> None:
        original(image, fp, *args, **options)
        if isinstance(fp, str | os.PathLike) and sys._getframe(1).f_globals is shell.user_global_ns:
            display(image)

    Image.Image.save = save
