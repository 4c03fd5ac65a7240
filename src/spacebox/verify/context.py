"""What a check works with, and where it writes down what it sees."""

import subprocess
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from spacebox.client.sync import Sandbox
from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.host.isolation.jail import Jail
from spacebox.host.processes import ProcessId
from spacebox.verify.lab.guest import Guest, Reply
from spacebox.verify.lab.world import Lab
from spacebox.verify.report import Observation

_SHOWN_CHARACTERS = 300


class Server(Protocol):
    """One that may be harmed: the private instance, or a test's."""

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


class Resident:
    """The sandbox that checks share. It is made when one first needs it."""

    def __init__(
        self, server: Server, box: Sandbox | None = None, probed: Guest | None = None
    ) -> None:
        self._server, self._box, self.probed = server, box, probed

    @property
    def id(self) -> str | None:
        return self._box.id if self._box else None

    @property
    def box(self) -> Sandbox:
        self._box = self._box or self._server.create()
        return self._box

    @property
    def guest(self) -> Guest:
        self.probed = self.probed or Guest(self.box)
        return self.probed


@dataclass
class Bench:
    """A claim that does not hold fails the check, which still goes on to read the servers."""

    server: Server
    settings: Settings
    resident: Resident
    network: Lab | None = None
    observations: list[Observation] = field(default_factory=list)
    facts: list[str] = field(default_factory=list)
    # Each with its fix.
    warnings: list[tuple[str, str]] = field(default_factory=list)

    @property
    def lab(self) -> Lab:
        assert self.network, "this check must be declared as needing the lab"
        return self.network

    @property
    def guest(self) -> Guest:
        """It starts each check with everything denied."""
        return self.resident.guest

    def expect(self, claim: str, seen: object, wanted: object = True) -> bool:
        self.observations.append(Observation("guard", claim, seen == wanted, _shown(seen)))
        return seen == wanted

    def control(self, claim: str, seen: object, wanted: object = True) -> None:
        self.observations.append(Observation("control", claim, seen == wanted, _shown(seen)))

    def nothing(self, claim: str, recorded: Collection[object]) -> None:
        self.expect(claim, list(recorded), [])

    def refused(self, attempt: str, reply: Reply, why: str | int) -> None:
        """`why` is the gateway's reason, or else its status."""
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
    """Its `name` is SECTION.WORD."""

    name: str
    title: str
    fix: str
    needs_lab: bool
    attempt: Callable[[Bench], None]

    @property
    def section(self) -> str:
        return self.name.partition(".")[0]


def check(
    name: str, title: str, fix: str, *, needs_lab: bool = True
) -> Callable[[Callable[[Bench], None]], Check]:
    return lambda attempt: Check(name, title, fix, needs_lab, attempt)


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


def _shown(seen: object) -> str:
    text = repr(seen)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
