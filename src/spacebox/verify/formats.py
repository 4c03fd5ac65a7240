"""Formats a report as text, JSON or JUnit, escaping any text that came from a guest."""

import json
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from xml.etree import ElementTree

from spacebox.verify.report import NOTICE, CheckResult, Report

JSON_FORMAT = 1
_INDENT = " " * 12


def as_text(report: Report, *, verbose: bool = False) -> str:
    return _escaped(_lines(report, verbose))


def as_json(report: Report) -> str:
    body = asdict(report)
    for fields, section in zip(body["sections"], report.sections, strict=True):
        fields["verdict"] = section.verdict
    head = {"format": JSON_FORMAT, "notice": NOTICE, "verdict": report.verdict}
    return json.dumps(head | body, indent=2)


def as_junit(report: Report) -> str:
    """Format as JUnit. It has no warnings, so they are written as skipped, never as passes."""
    root = ElementTree.Element("testsuites", _totals("spacebox verify", report.checks))
    properties = {"notice": NOTICE, **report.subject}
    properties |= {f"overridden: {each.name}": each.why for each in report.overrides}
    if report.not_selected:
        properties["not selected"] = " ".join(report.not_selected)
    for section in report.sections:
        suite = ElementTree.SubElement(root, "testsuite", _totals(section.name, section.checks))
        listed = ElementTree.SubElement(suite, "properties")
        for name, value in (properties | {"verdict": section.verdict}).items():
            ElementTree.SubElement(listed, "property", name=name, value=_escaped([value]))
        for check in section.checks:
            names = {"classname": section.name, "name": check.name}
            case = ElementTree.SubElement(suite, "testcase", names, time=f"{check.seconds:.3f}")
            if check.status != "pass":
                tag = "failure" if check.status == "fail" else "skipped"
                message = _escaped([f"{check.status}: {check.reasons[0]}"])
                ElementTree.SubElement(case, tag, message=message).text = _escaped(_problems(check))
            evidence = [check.title, *check.facts, *_evidence(check)]
            ElementTree.SubElement(case, "system-out").text = _escaped(evidence)
        caveats = [f"limit: {each}" for each in section.limits]
        caveats += [f"not tested: {each}" for each in report.not_tested]
        ElementTree.SubElement(suite, "system-out").text = _escaped(caveats)
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="us-ascii", xml_declaration=True)
    return document.decode() + "\n"


def _lines(report: Report, verbose: bool) -> Iterator[str]:
    yield "spacebox verify"
    yield from textwrap.wrap(NOTICE, 100)
    yield ""
    yield from (f"  {name:<10}{value}" for name, value in report.subject.items())
    for section in report.sections:
        left_out = sum(name.startswith(f"{section.name}.") for name in report.not_selected)
        part = f" ({left_out} of its checks not selected)" if left_out else ""
        yield from ("", f"{section.name.capitalize()}: {section.verdict.upper()}{part}")
        for check in section.checks:
            yield f"  {check.status.upper():<10}{check.name:<28}{check.title}"
            details = [*check.facts, *(_evidence(check) if verbose else ()), *_problems(check)]
            yield from (_INDENT + each for each in details)
        yield from _bullets("Limits, which no gateway can close", section.limits)
    yield from _bullets("Overridden for the lab", [f"{o.name}: {o.why}" for o in report.overrides])
    yield from _bullets("Not tested", report.not_tested)
    if report.not_selected:
        yield from _bullets("Not selected", [", ".join(report.not_selected)])
    counts = Counter(check.status for check in report.checks)
    totals = ", ".join(f"{count} {status}" for status, count in counts.items())
    part = f"; {len(report.not_selected)} not selected" if report.not_selected else ""
    yield from ("", f"Verdict: {report.verdict.upper()} ({totals}{part}) in {report.seconds:.0f} s")


def _bullets(heading: str, items: Iterable[str]) -> list[str]:
    lines = [
        line
        for item in items
        for line in textwrap.wrap(item, 100, initial_indent="  - ", subsequent_indent="    ")
    ]
    return ["", f"{heading}:", *lines] if lines else []


def _problems(check: CheckResult) -> list[str]:
    return [*check.reasons, *([f"fix: {check.fix}"] if check.fix else [])]


def _evidence(check: CheckResult) -> list[str]:
    return [
        f"{each.kind} {'held' if each.held else 'FAILED'}: {each.claim}; saw {each.seen}"
        for each in check.observations
    ]


def _totals(name: str, checks: Iterable[CheckResult]) -> dict[str, str]:
    counts = Counter(check.status for check in checks)
    totals = {"tests": counts.total(), "failures": counts["fail"], "errors": 0}
    totals["skipped"] = counts["skipped"] + counts["warning"]
    return {"name": name} | {key: str(value) for key, value in totals.items()}


def _escaped(lines: Iterable[str]) -> str:
    """Join lines, escaping unprintable characters, such as newlines and all that XML forbids."""
    return "\n".join(
        "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)
        for line in lines
    )
