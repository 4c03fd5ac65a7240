"""Turns what a check saw into its outcome. Nothing passes by default."""

from dataclasses import replace

from spacebox.verify.context import Bench, Check
from spacebox.verify.report import Outcome

_ERROR_CHARACTERS = 600
_CONTROL_FIX = (
    "a control failed, so this proves nothing either way; run `spacebox doctor`, look at the "
    "egress settings, and try again when the host is less busy"
)


def judge(check: Check, bench: Bench, error: BaseException | None = None) -> Outcome:
    seen = list(dict.fromkeys(bench.observations))
    passed = Outcome(check.name, check.title, "pass", facts=bench.facts, observations=seen)
    broken = [each for each in seen if not each.held]
    reasons = [
        f"{'control failed' if each.kind == 'control' else 'not so'}: {each.claim}; saw {each.seen}"
        for each in broken
    ]
    if error:
        said = f"{type(error).__name__}: {error}"[:_ERROR_CHARACTERS]
        reasons.append(f"it did not finish: {said}")
    elif not any(each.kind == "guard" for each in seen):
        reasons.append("it observed no guard")
    if reasons:
        only_controls = broken and all(each.kind == "control" for each in broken)
        fix = _CONTROL_FIX if only_controls else check.fix
        return replace(passed, status="fail", reasons=reasons, fix=fix)
    if bench.warnings:
        whys, fixes = zip(*bench.warnings, strict=True)
        return replace(passed, status="warning", reasons=whys, fix="; ".join(dict.fromkeys(fixes)))
    return passed


def skipped(check: Check, why: str, fix: str) -> Outcome:
    return Outcome(check.name, check.title, "skipped", [why], fix)
