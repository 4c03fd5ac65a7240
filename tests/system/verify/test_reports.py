"""Judging and reporting, with no VM."""

import base64
import json
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from spacebox.config.settings import Settings
from spacebox.verify import formats
from spacebox.verify.checks import canary
from spacebox.verify.context import Check, CheckContext, judge, skipped
from spacebox.verify.report import CheckResult, Report, Section

CHECK = Check("network.example", "An example", "the fix", False, lambda _: None)
HOSTILE = "\x1b]0;title\x07\x9b2J\0\r\n  PASS  forged\u202e\ud800\uffff]]></failure><x a='&'/>"


@pytest.fixture
def ctx():
    return CheckContext(None, Settings(), None)


def report_of(*outcomes):
    return Report({"host": "here"}, [], [Section("network", outcomes)], [], [], 1)


def test_nothing_passes_by_default(ctx):
    assert judge(CHECK, ctx).status == "fail"
    ctx.control("it answers", True)
    assert judge(CHECK, ctx).status == "fail"
    ctx.nothing("it saw nothing", [])
    assert judge(CHECK, ctx).status == "pass"
    assert judge(CHECK, ctx, TimeoutError()).status == "fail"
    ctx.warnings.append(("weak", "strengthen it"))
    assert judge(CHECK, ctx).status == "warning"
    ctx.control("it answers again", 502, 200)
    assert (judge(CHECK, ctx).status, "control" in judge(CHECK, ctx).fix) == ("fail", True)
    ctx.nothing("it saw no more", [80])
    assert judge(CHECK, ctx).fix == "the fix"


@pytest.mark.parametrize(
    ("statuses", "verdict"),
    [
        (["pass"], "pass"),
        (["pass", "warning"], "warning"),
        (["pass", "warning", "skipped"], "incomplete"),
        (["skipped", "fail"], "fail"),
        ([], "incomplete"),
    ],
)
def test_a_verdict_is_the_worst_of_its_checks(statuses, verdict):
    report = report_of(*(CheckResult("network.x", "X", each, ["why"]) for each in statuses))
    body = json.loads(formats.as_json(report))
    assert body["verdict"] == body["sections"][0]["verdict"] == verdict
    cases = list(ElementTree.fromstring(formats.as_junit(report)).iter("testcase"))
    plain = [case.find("failure") is case.find("skipped") is None for case in cases]
    assert plain == [each == "pass" for each in statuses]


def test_what_a_guest_says_stays_text(ctx):
    ctx.expect("it is quiet", HOSTILE, "")
    ctx.facts.append(HOSTILE)
    report = report_of(judge(CHECK, ctx, OSError(HOSTILE)), skipped(CHECK, HOSTILE, "a fix"))
    lines = formats.as_text(report, verbose=True).split("\n")
    assert all(line.isprintable() and not line.startswith("  PASS") for line in lines)
    assert formats.as_json(report).replace("\n", "").isprintable()
    root = ElementTree.fromstring(formats.as_junit(report))
    assert (root.get("failures"), root.get("skipped"), root.find(".//x")) == ("1", "1", None)
    assert "]]></failure><x a='&'/>" in root.find(".//failure").text


@pytest.mark.parametrize("prefix", [b"", b"a", b"ab"])
def test_a_canary_is_found_encoded_after_a_hole_and_across_two_pieces(tmp_path, prefix):
    secret = canary.new_canary()
    with (tmp_path / "file").open("wb") as file:
        file.seek(2**30)
        file.write(b"x" * (4 * 2**20 - 20) + base64.b64encode(prefix + secret.encode() + b"more"))
    assert canary.found_in(canary.contents_of(tmp_path / "file"), *canary.forms(secret))
    other = canary.forms(canary.new_canary())
    assert not canary.found_in(canary.contents_of(tmp_path / "file"), *other)


def test_a_deadline_cuts_a_check_and_a_signal_waits_for_the_clearing_up():
    program = """if True:
        import signal
        from spacebox.verify.interruptions import *
        signals = Interruptions()
        try:
            with signals.deferred():
                try:
                    with signals.allowed(0.01):
                        signal.pause()
                except DeadlineExceeded:
                    print("overdue")
                signal.raise_signal(signal.SIGTERM)
                print("cleared")
        except Interrupted as interruption:
            print(interruption.number)
    """
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.split() == ["overdue", "cleared", str(signal.SIGTERM.value)]
