"""Runs a check of `spacebox verify` against a test's own server."""

from pathlib import Path

import pytest

from spacebox.config.loader import read_settings
from spacebox.verify.context import Bench, Resident
from spacebox.verify.outcomes import judge


def each_of(checks):
    return pytest.mark.parametrize("check", checks, ids=lambda check: check.name)


def passes(check, server, *, lab=None, box=None, guest=None, may_warn=False):
    settings = read_settings(Path("/dev/null"), server.env, {})
    bench = Bench(server, settings, Resident(server, guest.box if guest else box, guest), lab)
    try:
        check.attempt(bench)
    finally:
        print(*bench.observations, sep="\n")  # Shown if it fails.
    outcome = judge(check, bench)
    assert outcome.status in ("pass", "warning" * may_warn), outcome.reasons
    return outcome
