"""One run: leaves the host's network, builds the lab, starts the instance and tries each check."""

import os
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.host import programs
from spacebox.host.isolation import netns
from spacebox.host.setup import requirements
from spacebox.model.errors import HostError
from spacebox.node.host_assets import AssetBuilder, host_arch
from spacebox.verify import checks, outcomes, overrides, scratch
from spacebox.verify.context import Bench, Check, Resident
from spacebox.verify.instance import START_SECONDS, Instance
from spacebox.verify.interruptions import Interruptions, Overdue
from spacebox.verify.lab import namespaces
from spacebox.verify.lab.world import Lab
from spacebox.verify.report import NETWORK_LIMITS, Outcome, Report, Section

_NOT_TESTED = (
    "The running server, its keys, and the policies and templates of its sandboxes.",
    "The real network: its firewall, resolvers, proxy and private CAs.",
    "Flaws in the VMM, the kernel or the CPU, and side channels.",
)
_NOT_TESTED_IN_A_CLUSTER = (
    "The cluster: PostgreSQL, shared storage, the links between replicas and nodes, failover, and "
    "every other machine. The private instance is a single server on this one."
)


class _ObstacleError(Exception):
    """Why checks can't run, and the fix."""


def run(
    installation: Paths,
    settings: Settings,
    chosen: Sequence[Check],
    parent: Path,
    progress: Callable[[Outcome], None],
) -> Report:
    """Takes this process over: its signals, and its network for good. Raises Interrupted."""
    started, subject = time.monotonic(), _subject(installation, settings)
    signals, outcomes = Interruptions(), {}
    with signals.held(), scratch.scratch_folder(parent) as folder:
        paths = Paths(folder / "home", folder / "cache")
        environment, overridden = overrides.private_environment(settings, os.environ, paths)
        instance = Instance(paths, environment, signals)
        session = _Session(installation, settings, instance, environment, signals)
        with ExitStack() as stack:
            stack.callback(instance.kill)
            for outcome in session.outcomes(chosen, folder, stack):
                outcomes[outcome.name] = outcome
                progress(outcome)
    sections = [
        Section(name, found, NETWORK_LIMITS if name == "network" else ())
        for name in checks.SECTIONS
        if (found := [outcomes[each.name] for each in chosen if each.section == name])
    ]
    clustered = settings.role != "all" or installation.node_id.exists()
    return Report(
        subject | {"runtime": ", ".join(sorted(instance.runtimes)) or "none was started"},
        overridden,
        sections,
        [each.name for each in checks.ALL if each not in chosen],
        [*_NOT_TESTED, *[_NOT_TESTED_IN_A_CLUSTER] * clustered],
        time.monotonic() - started,
    )


def _subject(installation: Paths, settings: Settings) -> dict[str, str]:
    return {
        "version": version("spacebox"),
        "host": platform.node(),
        "kernel": f"{platform.system()} {platform.release()} {platform.machine()}",
        "home": str(installation.home),
        "settings": overrides.summary(settings),
        "role": settings.role,
        "uid": str(os.geteuid()),
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
    }


@dataclass
class _Session:
    installation: Paths
    settings: Settings
    instance: Instance
    environment: dict[str, str]
    signals: Interruptions

    def outcomes(
        self, chosen: Sequence[Check], folder: Path, stack: ExitStack
    ) -> Iterator[Outcome]:
        try:
            with self.signals.allowed(START_SECONDS):
                self._prepare()
                lab = self._build_lab(folder)
                if isinstance(lab, Lab):
                    stack.enter_context(lab.host.entered())
                    self.environment["SSL_CERT_FILE"] = str(lab.authority.file)
                self.instance.start()
        except (_ObstacleError, HostError, OSError, Overdue) as error:
            why = str(error) or "the private server did not start in time"
            said = (
                error.args if isinstance(error, _ObstacleError) else (why, "run `spacebox doctor`")
            )
            yield from (outcomes.skipped(each, *said) for each in chosen)
            return
        resident = Resident(self.instance)
        for check in chosen:
            if check.needs_lab and isinstance(lab, tuple):
                yield outcomes.skipped(check, *lab)
                continue
            bench = Bench(
                self.instance, self.settings, resident, lab if isinstance(lab, Lab) else None
            )
            yield (outcome := self._try(check, bench))
            if outcome.status == "fail":  # It may have left the shared guest in any state.
                resident = Resident(self.instance)

    def _prepare(self) -> None:
        try:
            namespaces.leave_the_hosts_network()
        except OSError as error:
            fix = "run this as root or allow user namespaces; in a container, run it privileged"
            raise _ObstacleError(f"no network namespace can be made: {error}", fix) from None
        scratch.borrow_images(self.installation, self.instance.paths.cache)
        workshop = AssetBuilder(self.instance.paths, self.settings)
        # Nothing can be downloaded from here.
        missing = requirements.missing_to_run(host_arch())
        if missing := missing or workshop.recipes.missing(workshop.images):
            raise _ObstacleError(f"this host lacks {', '.join(missing)}", "run `spacebox setup`")

    def _build_lab(self, folder: Path) -> Lab | tuple[str, str]:
        """Or else why there can be none, and the fix."""
        if obstacle := netns.obstacle():
            return f"guests have no network, because {obstacle[0]}", obstacle[1]
        if programs.find("ip") is None:
            return "the lab is wired with `ip`, which is not installed", "install iproute2"
        try:
            return Lab(folder)
        except OSError as error:
            return f"the lab can't be built: {error}", "use a kernel that has veth and IPv6"

    def _try(self, check: Check, bench: Bench) -> Outcome:
        started = time.monotonic()
        failure: Exception | None = None
        seconds = 2 * (self.settings.boot_timeout_seconds + self.settings.agent_timeout_seconds)
        try:
            with self.signals.allowed(seconds):
                self._reset(bench)
                check.attempt(bench)
        except Overdue:
            failure = TimeoutError(f"it took more than {seconds:g} s")
        except Exception as error:
            failure = error
        return replace(outcomes.judge(check, bench, failure), seconds=time.monotonic() - started)

    def _reset(self, bench: Bench) -> None:
        if not self.instance.running:
            self.instance.start()
        self.instance.delete_all(but=bench.resident.id)
        if guest := bench.resident.probed:
            guest.call("close_all")
            guest.allow()
        if bench.network:
            bench.network.reset()
