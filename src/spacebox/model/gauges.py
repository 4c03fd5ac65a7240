"""Gauges. Each is read when it is asked for, so none can go stale."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Gauge:
    name: str
    help: str
    # One number, or one for each value of `label`. Those must be a fixed set.
    value: float | Mapping[str, float]
    label: str = "state"
