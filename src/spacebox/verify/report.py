"""The results of a run. Field names are the keys of the JSON report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Status = Literal["pass", "warning", "skipped", "fail"]
Verdict = Literal["pass", "warning", "incomplete", "fail"]

NOTICE = (
    "This is a self-test, not an audit. It tries known failures on a private instance, and can't "
    "show that there are no others."
)
# No gateway can close these gaps.
NETWORK_LIMITS = (
    "An allowed site that relays or stores data carries it onward. Narrow the site by method and "
    "path, and use require_credential.",
    "A wildcard rule lets a guest put data in the labels of a name.",
    "Where the default is to allow, a denied name is reached by its address or another name.",
    "Where TLS is passed through, only its server name is checked, and not the Host inside.",
    "A host that is given a secret can disguise it and echo it.",
)


@dataclass(frozen=True)
class Observation:
    """A tested claim. A control shows that a successful attempt would have been noticed."""

    kind: Literal["guard", "control"]
    claim: str
    held: bool
    seen: str


@dataclass(frozen=True)
class CheckResult:
    name: str
    title: str
    status: Status
    # Why it did not pass.
    reasons: Sequence[str] = ()
    fix: str | None = None
    facts: Sequence[str] = ()
    observations: Sequence[Observation] = ()
    seconds: float = 0


@dataclass(frozen=True)
class Section:
    name: str
    checks: Sequence[CheckResult]
    limits: Sequence[str] = ()

    @property
    def verdict(self) -> Verdict:
        return _verdict(self.checks)


@dataclass(frozen=True)
class Override:
    """A replaced setting. It omits the installation's own value, which may be a password."""

    name: str
    why: str


@dataclass(frozen=True)
class Report:
    # The version, the host, the time and what sandboxes ran on.
    subject: dict[str, str]
    overrides: Sequence[Override]
    sections: Sequence[Section]
    not_selected: Sequence[str]
    not_tested: Sequence[str]
    seconds: float

    @property
    def checks(self) -> list[CheckResult]:
        return [check for section in self.sections for check in section.checks]

    @property
    def verdict(self) -> Verdict:
        return _verdict(self.checks)


def _verdict(checks: Sequence[CheckResult]) -> Verdict:
    found = {check.status for check in checks}
    if "fail" in found:
        return "fail"
    if "skipped" in found or not found:
        return "incomplete"
    return "warning" if "warning" in found else "pass"
