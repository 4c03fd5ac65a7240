"""A report as text, JSON and JUnit. Whatever a guest said stays text in each."""

import json
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from xml.etree import ElementTree

from spacebox.verify.report import NOTICE, Outcome, Report

JSON_FORMAT = 1
_INDENT = " " * 12


def as_text(report: Report, *, verbose: bool = False) -> str:
    return _inert(_lines(report, verbose))


def as_json(report: Report) -> str:
    body = asdict(report)
    for fields, section in zip(body["sections"], report.sections, strict=True):
        fields["verdict"] = section.verdict
    head = {"format": JSON_FORMAT, "notice": NOTICE, "verdict": report.verdict}
    return json.dumps(head | body, indent=2)


def as_junit(report: Report) -> str:
    """JUnit has no warnings. One is written as skipped, so that it never counts as a pass."""
    root = ElementTree.Element("testsuites", _totals("spacebox verify", report.checks))
    properties = {"notice": NOTICE, **report.subject}
    properties |= {f"overridden: {each.name}": each.why for each in report.overrides}
    properties |= {"not selected": " ".join(report.not_selected)} if report.not_selected else {}
    for section in report.sections:
        suite = ElementTree.SubElement(root, "testsuite", _totals(section.name, section.checks))
        listed = ElementTree.SubElement(suite, "properties")
        for name, value in (properties | {"verdict": section.verdict}).items():
            ElementTree.SubElement(listed, "property", name=name, value=_inert([value]))
        for check in section.checks:
            names = {"classname": section.name, "name": check.name}
            case = ElementTree.SubElement(suite, "testcase", names, time=f"{check.seconds:.3f}")
            if check.status != "pass":
                tag = "failure" if check.status == "fail" else "skipped"
                message = _inert([f"{check.status}: {check.reasons[0]}"])
                ElementTree.SubElement(case, tag, message=message).text = _inert(_problems(check))
            evidence = [check.title, *check.facts, *_evidence(check)]
            ElementTree.SubElement(case, "system-out").text = _inert(evidence)
        caveats = [f"limit: {each}" for each in section.limits]
        caveats += [f"not tested: {each}" for each in report.not_tested]
        ElementTree.SubElement(suite, "system-out").text = _inert(caveats)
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
        yield from _listed("Limits, which no gateway can close", section.limits)
    yield from _listed("Overridden for the lab", [f"{o.name}: {o.why}" for o in report.overrides])
    yield from _listed("Not tested", report.not_tested)
    yield from _listed("Not selected", [", ".join(report.not_selected)] * bool(report.not_selected))
    counts = Counter(check.status for check in report.checks)
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    part = f"; {len(report.not_selected)} not selected" if report.not_selected else ""
    yield from ("", f"Verdict: {report.verdict.upper()} ({tally}{part}) in {report.seconds:.0f} s")


def _listed(heading: str, items: Iterable[str]) -> list[str]:
    lines = [
        line
        for item in items
        for line in textwrap.wrap(item, 100, initial_indent="  - ", subsequent_indent="    ")
    ]
    return ["", f"{heading}:", *lines] if lines else []


def _problems(check: Outcome) -> list[str]:
    return [*check.reasons, *([f"fix: {check.fix}"] if check.fix else [])]


def _evidence(check: Outcome) -> list[str]:
    return [
        f"{each.kind} {'held' if each.held else 'FAILED'}: {each.claim}; saw {each.seen}"
        for each in check.observations
    ]


def _totals(name: str, checks: Iterable[Outcome]) -> dict[str, str]:
    counts = Counter(check.status for check in checks)
    totals = {"tests": counts.total(), "failures": counts["fail"], "errors": 0}
    totals["skipped"] = counts["skipped"] + counts["warning"]
    return {"name": name} | {key: str(value) for key, value in totals.items()}


def _inert(lines: Iterable[str]) -> str:
    """Only we end a line. What can't be printed is also all that XML can't hold."""
    return "\n".join(
        "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)
        for line in lines
    )
