"""Whether an address is one of this host's own. The kernel is asked, and no packet is sent."""

import socket
import struct

from spacebox.model.network import addresses
from spacebox.model.network.hostnames import Address

_RTM_NEWROUTE, _RTM_GETROUTE, _NLM_F_REQUEST, _RTA_DST = 24, 26, 1, 1
_LOCAL, _BROADCAST, _ANYCAST = 2, 3, 4
_TYPE_OFFSET = 23


def is_local(address: Address) -> bool:
    return any(map(_routes_to_us, (address, *addresses.embedded(address))))


def _routes_to_us(address: Address) -> bool:
    family, size = socket.AF_INET if address.version == 4 else socket.AF_INET6, len(address.packed)
    body = struct.pack("BB10xHH", family, size * 8, 4 + size, _RTA_DST) + address.packed
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, socket.NETLINK_ROUTE) as kernel:
        kernel.send(struct.pack("IHH8x", 16 + len(body), _RTM_GETROUTE, _NLM_F_REQUEST) + body)
        reply = kernel.recv(4096)
    routed = struct.unpack_from("4xH", reply)[0] == _RTM_NEWROUTE
    return routed and reply[_TYPE_OFFSET] in (_LOCAL, _BROADCAST, _ANYCAST)
