"""Defines a check, the context in which it records observations, and how they become a result."""

import subprocess
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from spacebox.client.sync import Sandbox
from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.host.isolation.jail import Jail
from spacebox.host.processes import ProcessId
from spacebox.verify.lab.guest import Guest, Reply
from spacebox.verify.lab.world import Lab
from spacebox.verify.report import CheckResult, Observation

_MAX_REPR_CHARACTERS = 300
_MAX_ERROR_CHARACTERS = 600
_CONTROL_FIX = (
    "a control failed, so this proves nothing either way; run `spacebox doctor`, look at the "
    "egress settings, and try again when the host is less busy"
)


class Server(Protocol):
    """A server that checks may kill and damage: the private server, or a test's."""

    paths: Paths
    url: str
    token: str
    process: subprocess.Popen[bytes]

    @property
    def log(self) -> str: ...

    @property
    def gateway(self) -> Jail | None: ...

    def jail(self, sandbox_id: str) -> Jail | None: ...

    def create(self, **options: Any) -> Sandbox: ...

    def database_files(self) -> list[Path]: ...

    def start(self) -> object: ...

    def kill(self) -> None: ...


class SharedSandbox:
    """The sandbox that checks share, created on first use."""

    def __init__(
        self, server: Server, box: Sandbox | None = None, started_guest: Guest | None = None
    ) -> None:
        self._server, self._box, self.started_guest = server, box, started_guest

    @property
    def id(self) -> str | None:
        return self._box.id if self._box else None

    @property
    def box(self) -> Sandbox:
        self._box = self._box or self._server.create()
        return self._box

    @property
    def guest(self) -> Guest:
        self.started_guest = self.started_guest or Guest(self.box)
        return self.started_guest


@dataclass
class CheckContext:
    """Records a check's observations. A failed one fails the check, but does not stop it."""

    server: Server
    settings: Settings
    shared: SharedSandbox
    network: Lab | None = None
    observations: list[Observation] = field(default_factory=list)
    facts: list[str] = field(default_factory=list)
    # Each is a (reason, fix) pair.
    warnings: list[tuple[str, str]] = field(default_factory=list)

    @property
    def lab(self) -> Lab:
        assert self.network, "this check must be declared as needing the lab"
        return self.network

    @property
    def guest(self) -> Guest:
        """The shared guest. Its policy denies everything at the start of each check."""
        return self.shared.guest

    def expect(self, claim: str, seen: object, wanted: object = True) -> bool:
        self.observations.append(Observation("guard", claim, seen == wanted, _short_repr(seen)))
        return seen == wanted

    def control(self, claim: str, seen: object, wanted: object = True) -> None:
        self.observations.append(Observation("control", claim, seen == wanted, _short_repr(seen)))

    def nothing(self, claim: str, recorded: Collection[object]) -> None:
        """Expect `recorded` to be empty."""
        self.expect(claim, list(recorded), [])

    def refused(self, attempt: str, reply: Reply, why: str | int) -> None:
        """Expect a denial. `why` is the gateway's reason, or an HTTP status."""
        seen = reply.status if isinstance(why, int) else reply.denial or reply.status
        self.expect(f"{attempt} is refused ({why})", seen, why)

    def jail(self, box: Sandbox) -> Jail:
        if (jail := self.server.jail(box.id)) is None:
            raise LookupError(f"{box.id} has no jail")
        return jail

    def vmm(self, box: Sandbox) -> ProcessId:
        if (program := self.jail(box).program) is None:
            raise LookupError(f"the jail of {box.id} holds no VMM")
        return program

    def gateway(self) -> ProcessId:
        if not (jail := self.server.gateway) or not (program := jail.program):
            raise LookupError("no gateway runs")
        return program


@dataclass(frozen=True)
class Check:
    """One check. Its `name` has the form SECTION.WORD."""

    name: str
    title: str
    fix: str
    needs_lab: bool
    run: Callable[[CheckContext], None]

    @property
    def section(self) -> str:
        return self.name.partition(".")[0]


def check(
    name: str, title: str, fix: str, *, needs_lab: bool = True
) -> Callable[[Callable[[CheckContext], None]], Check]:
    return lambda run: Check(name=name, title=title, fix=fix, needs_lab=needs_lab, run=run)


def judge(check: Check, ctx: CheckContext, error: BaseException | None = None) -> CheckResult:
    """Turn a check's observations into its result. A check that tested no guard fails."""
    seen = list(dict.fromkeys(ctx.observations))
    passed = CheckResult(check.name, check.title, "pass", facts=ctx.facts, observations=seen)
    broken = [each for each in seen if not each.held]
    reasons = [
        f"{'control failed' if each.kind == 'control' else 'not so'}: {each.claim}; saw {each.seen}"
        for each in broken
    ]
    if error:
        message = f"{type(error).__name__}: {error}"[:_MAX_ERROR_CHARACTERS]
        reasons.append(f"it did not finish: {message}")
    elif not any(each.kind == "guard" for each in seen):
        reasons.append("it observed no guard")
    if reasons:
        only_controls = broken and all(each.kind == "control" for each in broken)
        fix = _CONTROL_FIX if only_controls else check.fix
        return replace(passed, status="fail", reasons=reasons, fix=fix)
    if ctx.warnings:
        whys, fixes = zip(*ctx.warnings, strict=True)
        return replace(passed, status="warning", reasons=whys, fix="; ".join(dict.fromkeys(fixes)))
    return passed


def skipped(check: Check, why: str, fix: str) -> CheckResult:
    return CheckResult(check.name, check.title, "skipped", reasons=[why], fix=fix)


def wait_until(what: str, condition: Callable[[], object], seconds: float = 200) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds:g} s in vain until {what}")
        time.sleep(0.02)


def error_of(attempt: Callable[[], object], *kinds: type[Exception]) -> Exception | None:
    try:
        attempt()
    except kinds as error:
        return error
    return None


def _short_repr(seen: object) -> str:
    text = repr(seen)
    return text if len(text) <= _MAX_REPR_CHARACTERS else f"{text[:_MAX_REPR_CHARACTERS]}..."
