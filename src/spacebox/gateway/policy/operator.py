"""The operator's egress settings, which override every sandbox's policy."""

from dataclasses import dataclass, field
from ipaddress import IPv4Network

from spacebox.model.network import hostnames
from spacebox.model.network.addresses import Network
from spacebox.model.network.policy import WEB_PORTS


@dataclass(frozen=True)
class Proxy:
    """The operator's HTTP proxy, used for all hosts except the bypassed ones."""

    host: str
    port: int
    tls: bool = False
    authorization: str | None = field(default=None, repr=False)
    # A name also covers its subdomains, and "*" covers every host.
    bypassed_names: tuple[str, ...] = ()
    bypassed_ranges: tuple[Network, ...] = ()

    def applies_to(self, host: str) -> bool:
        if "*" in self.bypassed_names:
            return False
        if address := hostnames.as_address(host):
            return not any(address in each for each in self.bypassed_ranges)
        return not any(host == each or host.endswith(f".{each}") for each in self.bypassed_names)


@dataclass(frozen=True)
class Operator:
    api_port: int
    synthetic_range: IPv4Network
    max_connections: int
    max_names: int
    bytes_per_second: int
    allow_ranges: tuple[Network, ...] = ()
    pins: dict[str, tuple[hostnames.Address, ...]] = field(default_factory=dict)
    # Pairs of a name and a port. None means the web ports.
    mirrors: tuple[tuple[str, int | None], ...] = ()
    resolvers: tuple[tuple[str, int], ...] = ()
    # The trusted root certificates, as PEM.
    roots: str = field(default="", repr=False)
    proxy: Proxy | None = None

    def mirrors_name(self, name: str) -> bool:
        return any(name == mirror for mirror, _ in self.mirrors)

    def mirrors_port(self, name: str, port: int) -> bool:
        return (name, port) in self.mirrors or (port in WEB_PORTS and (name, None) in self.mirrors)

    def proxy_for(self, host: str) -> Proxy | None:
        return self.proxy if self.proxy and self.proxy.applies_to(host) else None
