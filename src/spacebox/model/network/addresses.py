"""The addresses that no sandbox reaches unless the operator says so."""

from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network

from spacebox.model.network.hostnames import Address

Network = IPv4Network | IPv6Network

# The first match gives the kind. They are listed because `is_global` differs between Pythons.
_KINDS = {
    "metadata": "169.254.169.254 169.254.170.2 100.100.100.200 168.63.129.16 192.0.0.192 "
    "fd00:ec2::/32 fd20:ce::254",
    "unspecified": "0.0.0.0/8 ::",
    "loopback": "127.0.0.0/8 ::1",
    "private": "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 fc00::/7 fec0::/10",
    "CGNAT": "100.64.0.0/10",
    "link-local": "169.254.0.0/16 fe80::/10",
    "multicast": "224.0.0.0/4 ff00::/8",
    "reserved": "192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 198.18.0.0/15 198.51.100.0/24 "
    "203.0.113.0/24 240.0.0.0/4 2001::/23 2001:db8::/32 3fff::/20 64:ff9b:1::/48",
}
REFUSED: dict[Network, str] = {
    ip_network(text): kind for kind, networks in _KINDS.items() for text in networks.split()
}

_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
_MAPPED = IPv6Network("::ffff:0:0/96")
_ENDS_IN_IPV4 = (_NAT64, _MAPPED, IPv6Network("::ffff:0:0:0/96"), IPv6Network("::/96"))
_ISATAP = (0x0000_5EFE, 0x0200_5EFE)


def embedded(address: Address) -> list[IPv4Address]:
    """Return the IPv4 addresses that a packet to this IPv6 address may be delivered to."""
    if not isinstance(address, IPv6Address) or int(address) <= 1:
        return []
    found = list(address.teredo or ())
    if address.sixtofour:
        found.append(address.sixtofour)
    if any(address in net for net in _ENDS_IN_IPV4) or int(address) >> 32 & 0xFFFF_FFFF in _ISATAP:
        found.append(IPv4Address(int(address) & 0xFFFF_FFFF))
    return found


def refused_kind(address: Address) -> str | None:
    """Return the kind of a refused address, or None for an ordinary public one."""
    for each in (*embedded(address), address):
        for network, kind in REFUSED.items():
            if each in network:
                return kind
    routable = address.version == 4 or any(address in n for n in (_GLOBAL_UNICAST, _NAT64, _MAPPED))
    return None if routable else "reserved"


def lies_within(network: Network, outer: Network) -> bool:
    return network.network_address in outer and network.broadcast_address in outer
