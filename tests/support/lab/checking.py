"""Runs a check of `spacebox verify` against a test's own server."""

from pathlib import Path

import pytest

from spacebox.config.loader import read_settings
from spacebox.verify.context import CheckContext, SharedSandbox, judge


def each_of(checks):
    return pytest.mark.parametrize("check", checks, ids=lambda check: check.name)


def passes(check, server, *, lab=None, box=None, guest=None, may_warn=False):
    settings = read_settings(Path("/dev/null"), server.env, {})
    ctx = CheckContext(
        server, settings, SharedSandbox(server, guest.box if guest else box, guest), lab
    )
    try:
        check.run(ctx)
    finally:
        print(*ctx.observations, sep="\n")  # Shown if it fails.
    outcome = judge(check, ctx)
    assert outcome.status in ("pass", "warning" * may_warn), outcome.reasons
    return outcome
