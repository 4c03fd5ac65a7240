"""The gateway's state for one sandbox."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from spacebox.gateway.dns.synthetic_ips import SyntheticIps
from spacebox.gateway.fairness import Throttle
from spacebox.gateway.policy.errors import DeniedError, EgressError
from spacebox.gateway.policy.operator import Operator
from spacebox.gateway.records.journal import Journal
from spacebox.gateway.records.usage_counters import UsageCounters
from spacebox.gateway.transport.certificates import CertificateAuthority
from spacebox.gateway.transport.dialer import Dialer
from spacebox.gateway.transport.socks import SocksDialer
from spacebox.model.network.rules import EgressConfig, Ruleset

_MAX_LABELS = 4096


class SandboxState:
    """The egress config and the dialer are replaced when the policy or the settings change."""

    def __init__(
        self,
        egress: EgressConfig,
        dialer: Dialer,
        authority: CertificateAuthority,
        synthetic_ips: SyntheticIps,
        journal: Journal,
        usage: UsageCounters,
    ) -> None:
        self.egress = egress
        self.dialer = dialer
        self.authority = authority
        self.synthetic_ips = synthetic_ips
        self.journal = journal
        self.usage = usage
        self.throttle = Throttle(dialer.operator.bytes_per_second)
        # Maps each real address to the name last resolved to it. Used for the journal only.
        self.labels: dict[str, str] = {}
        self._connections = 0

    @property
    def ruleset(self) -> Ruleset:
        return self.egress.ruleset

    @property
    def operator(self) -> Operator:
        return self.dialer.operator

    @property
    def outbound_dialer(self) -> Dialer | SocksDialer:
        proxy = self.ruleset.proxy
        return SocksDialer(self.dialer, self.egress, proxy, self.usage) if proxy else self.dialer

    @property
    def proxy_settings(self) -> object:
        """The proxy and the ranges it was checked against. A change in them closes connections."""
        proxy = self.ruleset.proxy
        return proxy and (proxy.host, proxy.port, self.operator.allow_ranges)

    def label(self, address: str, name: str) -> None:
        self.labels.pop(address, None)
        self.labels[address] = name
        if len(self.labels) > _MAX_LABELS:
            del self.labels[next(iter(self.labels))]

    def record_error(self, error: EgressError, **where: Any) -> None:
        why = {"reason": error.reason, "message": error.message, "rule": error.rule}
        with suppress(OSError):  # A full disk must not change the outcome.
            self.journal.record(verdict=error.verdict, **why, **where)

    @contextmanager
    def connection(self) -> Iterator[None]:
        """Count a connection, or an HTTP/2 stream, against the sandbox's limit."""
        if self._connections >= (limit := self.operator.max_connections):
            message = f"the sandbox has its limit of {limit} connections (egress_max_connections)"
            raise DeniedError("too_many_connections", message)
        self._connections += 1
        try:
            yield
        finally:
            self._connections -= 1


class PolicyChecks:
    """The checks that allowed a connection, kept so that a policy change can repeat them."""

    def __init__(self) -> None:
        self._checks: list[Callable[[], object]] = []

    @contextmanager
    def registered(self, check: Callable[[], object]) -> Iterator[None]:
        self._checks.append(check)
        try:
            yield
        finally:
            self._checks.remove(check)

    def check(self) -> None:
        """Repeat the checks. Raises DeniedError if one now fails."""
        for check in self._checks:
            check()
