"""Leaves the host's network, builds the lab, starts the private server and runs each check."""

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
from spacebox.verify import checks, overrides, scratch
from spacebox.verify.context import Check, CheckContext, SharedSandbox, judge, skipped
from spacebox.verify.interruptions import DeadlineExceeded, Interruptions
from spacebox.verify.lab import namespaces
from spacebox.verify.lab.world import Lab
from spacebox.verify.report import NETWORK_LIMITS, CheckResult, Report, Section
from spacebox.verify.server import START_SECONDS, PrivateServer

_NOT_TESTED = (
    "The running server, its keys, and the policies and templates of its sandboxes.",
    "The real network: its firewall, resolvers, proxy and private CAs.",
    "Flaws in the VMM, the kernel or the CPU, and side channels.",
)
_NOT_TESTED_IN_A_CLUSTER = (
    "The cluster: PostgreSQL, shared storage, the links between replicas and nodes, failover, and "
    "every other machine. The private instance is a single server on this one."
)


class _CannotRunError(Exception):
    """Checks can't run. The arguments are the reason and the fix."""


def run(
    installation: Paths,
    settings: Settings,
    chosen: Sequence[Check],
    parent: Path,
    progress: Callable[[CheckResult], None],
) -> Report:
    """Run the checks. This replaces the process's signal handlers and network permanently.

    Raises Interrupted on a signal.
    """
    started, subject = time.monotonic(), _subject(installation, settings)
    signals, results = Interruptions(), {}
    with signals.deferred(), scratch.scratch_folder(parent) as folder:
        paths = Paths(folder / "home", folder / "cache")
        environment, overridden = overrides.private_environment(settings, os.environ, paths)
        server = PrivateServer(paths, environment, signals)
        runner = _Runner(installation, settings, server, environment, signals)
        with ExitStack() as stack:
            stack.callback(server.kill)
            for result in runner.results(chosen, folder, stack):
                results[result.name] = result
                progress(result)
    sections = [
        Section(name, found, NETWORK_LIMITS if name == "network" else ())
        for name in checks.SECTIONS
        if (found := [results[each.name] for each in chosen if each.section == name])
    ]
    clustered = settings.role != "all" or installation.node_id.exists()
    return Report(
        subject=subject | {"runtime": ", ".join(sorted(server.runtimes)) or "none was started"},
        overrides=overridden,
        sections=sections,
        not_selected=[each.name for each in checks.ALL if each not in chosen],
        not_tested=[*_NOT_TESTED, _NOT_TESTED_IN_A_CLUSTER] if clustered else _NOT_TESTED,
        seconds=time.monotonic() - started,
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
class _Runner:
    installation: Paths
    settings: Settings
    server: PrivateServer
    environment: dict[str, str]
    signals: Interruptions

    def results(
        self, chosen: Sequence[Check], folder: Path, stack: ExitStack
    ) -> Iterator[CheckResult]:
        try:
            with self.signals.allowed(START_SECONDS):
                self._prepare()
                lab = self._build_lab(folder)
                if isinstance(lab, Lab):
                    stack.enter_context(lab.host.entered())
                    self.environment["SSL_CERT_FILE"] = str(lab.authority.file)
                self.server.start()
        except _CannotRunError as error:
            yield from (skipped(each, *error.args) for each in chosen)
            return
        except (HostError, OSError, DeadlineExceeded) as error:
            why = str(error) or "the private server did not start in time"
            yield from (skipped(each, why, "run `spacebox doctor`") for each in chosen)
            return
        shared = SharedSandbox(self.server)
        for check in chosen:
            if check.needs_lab and isinstance(lab, tuple):
                yield skipped(check, *lab)
                continue
            ctx = CheckContext(
                self.server, self.settings, shared, lab if isinstance(lab, Lab) else None
            )
            yield (result := self._run_check(check, ctx))
            if result.status == "fail":  # It may have left the shared guest in any state.
                shared = SharedSandbox(self.server)

    def _prepare(self) -> None:
        try:
            namespaces.leave_the_hosts_network()
        except OSError as error:
            fix = "run this as root or allow user namespaces; in a container, run it privileged"
            raise _CannotRunError(f"no network namespace can be made: {error}", fix) from None
        scratch.link_images(self.installation, self.server.paths.cache)
        builder = AssetBuilder(self.server.paths, self.settings)
        # Nothing can be downloaded in the new namespace.
        missing = requirements.missing_to_run(host_arch())
        missing = missing or builder.recipes.missing(builder.images)
        if missing:
            raise _CannotRunError(f"this host lacks {', '.join(missing)}", "run `spacebox setup`")

    def _build_lab(self, folder: Path) -> Lab | tuple[str, str]:
        """Return the lab, or the reason why it can't be built and the fix."""
        if obstacle := netns.obstacle():
            return f"guests have no network, because {obstacle[0]}", obstacle[1]
        if programs.find("ip") is None:
            return "the lab is wired with `ip`, which is not installed", "install iproute2"
        try:
            return Lab(folder)
        except OSError as error:
            return f"the lab can't be built: {error}", "use a kernel that has veth and IPv6"

    def _run_check(self, check: Check, ctx: CheckContext) -> CheckResult:
        started = time.monotonic()
        failure: Exception | None = None
        seconds = 2 * (self.settings.boot_timeout_seconds + self.settings.agent_timeout_seconds)
        try:
            with self.signals.allowed(seconds):
                self._reset(ctx)
                check.run(ctx)
        except DeadlineExceeded:
            failure = TimeoutError(f"it took more than {seconds:g} s")
        except Exception as error:
            failure = error
        return replace(judge(check, ctx, failure), seconds=time.monotonic() - started)

    def _reset(self, ctx: CheckContext) -> None:
        if not self.server.running:
            self.server.start()
        self.server.delete_all(keep=ctx.shared.id)
        if guest := ctx.shared.started_guest:
            guest.call("close_all")
            guest.allow()
        if ctx.network:
            ctx.network.reset()
