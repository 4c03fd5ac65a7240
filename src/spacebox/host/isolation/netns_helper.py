"""A helper program that configures other processes' network namespaces, without privileges.

The server can't do this itself: only a single-threaded process may enter a user namespace, and
libnftables exits on errors. Each request on stdin is a verb with two descriptors: a namespace, and
a socket for the reply. A forked child serves it.

This file is run by its path, and imports nothing from spacebox.
"""

import ctypes
import fcntl
import os
import signal
import socket
import struct
import time
from contextlib import suppress

# The same for every VM, so that a snapshot fits any namespace.
TAP = "tap0"
TAP_MAC = "02:73:62:78:00:01"
GUEST_MAC = "02:73:62:78:00:02"
GATEWAY_ADDRESS = "169.254.64.1"
GUEST_ADDRESS = "169.254.64.2"
NETMASK = "255.255.255.252"
TUN = "/dev/net/tun"

_TCP_PORT, _DNS_PORT, _CLOSED_PORT = 1080, 1053, 9
_RULES = f"""
table inet spacebox
delete table inet spacebox
table inet spacebox {{
    chain screen {{
        type filter hook prerouting priority -150
        meta nfproto ipv6 drop
        ct state new limit rate over 2000/second burst 4000 packets drop
    }}
    chain steer {{
        type nat hook prerouting priority -100
        meta l4proto tcp redirect to :{_TCP_PORT}
        udp dport 53 redirect to :{_DNS_PORT}
        meta l4proto udp redirect to :{_CLOSED_PORT}
    }}
    chain deliver {{
        type filter hook input priority 0; policy drop
        tcp dport {_TCP_PORT} accept
        udp dport {{ {_DNS_PORT}, {_CLOSED_PORT} }} accept
    }}
    chain pass {{
        type filter hook forward priority 0; policy drop
    }}
}}
"""
# For a namespace without a tap. Even traffic to loopback is redirected to the sockets.
_RULES_WITHOUT_TAP = f"""
table ip spacebox
delete table ip spacebox
table ip spacebox {{
    chain steer {{
        type nat hook output priority -100
        meta l4proto tcp redirect to :{_TCP_PORT}
        udp dport 53 redirect to :{_DNS_PORT}
    }}
}}
"""
# These apply only to the namespace. Short timeouts keep its conntrack table small.
_TIMEOUTS = ("tcp_timeout_time_wait", "tcp_timeout_syn_sent", "tcp_timeout_syn_recv", "udp_timeout")
_SYSCTLS = {f"netfilter/nf_conntrack_{name}": "15" for name in _TIMEOUTS}

_CLONE_NEWUSER, _CLONE_NEWNET = 0x1000_0000, 0x4000_0000
_NS_GET_USERNS = 0xB701
_TUNSETIFF, _TUNSETPERSIST, _TUNSETOWNER = 0x4004_54CA, 0x4004_54CB, 0x4004_54CC
_IFF_UP, _IFF_TAP_NO_PI = 0x1, 0x1002
_SIOCSIFFLAGS, _SIOCSIFADDR, _SIOCSIFNETMASK, _SIOCSIFHWADDR = 0x8914, 0x8916, 0x891C, 0x8924
_SIOCADDRT, _SIOCGIFFLAGS = 0x890B, 0x8913
_RTF_UP = 0x1


class _Helper:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._nftables = None
        with suppress(OSError):
            self._nftables = ctypes.CDLL("libnftables.so.1")

    def serve(self, verb: bytes, namespace: int) -> list[socket.socket]:
        before = os.stat("/proc/self/ns/net").st_ino
        if verb == b"try":
            self._check(self._libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET))
        else:
            self._check(self._libc.setns(fcntl.ioctl(namespace, _NS_GET_USERNS), _CLONE_NEWUSER))
            self._check(self._libc.setns(namespace, _CLONE_NEWNET))
        if os.stat("/proc/self/ns/net").st_ino == before:
            raise OSError("this is the host's own network")
        if verb != b"listen":
            _add_tap(_only_uid() if verb == b"tap" else None)
        if verb == b"tap":
            return []
        if TAP in dict(socket.if_nameindex()).values():
            self._load_rules(_RULES)
        else:
            _route_to_loopback()
            self._load_rules(_RULES_WITHOUT_TAP)
        return _listen()

    def _load_rules(self, rules: str) -> None:
        if (library := self._nftables) is None:
            raise OSError("libnftables is not installed")
        library.nft_ctx_new.restype = ctypes.c_void_p
        library.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
        context = ctypes.c_void_p(library.nft_ctx_new(0))
        library.nft_ctx_buffer_error(context)
        if library.nft_run_cmd_from_buffer(context, rules.encode()) != 0:
            message = library.nft_ctx_get_error_buffer(context).decode().partition("\n")[0]
            raise OSError(f"the kernel refused the nftables rules: {message}")
        for name, value in _SYSCTLS.items():
            _set_sysctl(name, value)

    def _check(self, result: int) -> None:
        if result != 0:
            raise OSError(f"entering a namespace: {os.strerror(ctypes.get_errno())}")


def _only_uid() -> int:
    """Wait for bubblewrap to map the jail's only uid, and return it."""
    for _ in range(30_000):
        with open("/proc/self/uid_map") as file:
            if mapping := file.read().split():
                return int(mapping[0])
        time.sleep(0.001)
    raise OSError("its jail did not start")


def _add_tap(owner: int | None) -> None:
    """Create the tap, which `owner` may then open by name."""

    def request(value: bytes) -> bytes:
        return struct.pack("16s24s", TAP.encode(), value)

    _set_sysctl("ipv6/conf/default/disable_ipv6", "1")
    with open(TUN, "r+b", buffering=0) as tun, socket.socket() as any_socket:
        fcntl.ioctl(tun, _TUNSETIFF, request(struct.pack("H", _IFF_TAP_NO_PI)))
        fcntl.ioctl(tun, _TUNSETPERSIST, 1)
        if owner is not None:
            fcntl.ioctl(tun, _TUNSETOWNER, owner)
        for call, value in (
            (_SIOCSIFHWADDR, struct.pack("H6s", 1, bytes.fromhex(TAP_MAC.replace(":", "")))),
            (_SIOCSIFADDR, struct.pack("H2x4s", socket.AF_INET, socket.inet_aton(GATEWAY_ADDRESS))),
            (_SIOCSIFNETMASK, struct.pack("H2x4s", socket.AF_INET, socket.inet_aton(NETMASK))),
            (_SIOCSIFFLAGS, struct.pack("H", _IFF_UP)),
        ):
            fcntl.ioctl(any_socket, call, request(value))


def _route_to_loopback() -> None:
    """Add a route and a source address. A connection needs both before a rule can redirect it."""

    def address(text: str) -> bytes:
        return struct.pack("H2x4s8x", socket.AF_INET, socket.inet_aton(text))

    with socket.socket() as any_socket:
        # Wait for bubblewrap to bring loopback up. It would fail if we configured it first.
        for _ in range(30_000):
            reply = fcntl.ioctl(any_socket, _SIOCGIFFLAGS, struct.pack("40s", b"lo"))
            if struct.unpack_from("16xH", reply)[0] & _IFF_UP:
                break
            time.sleep(0.001)
        else:
            raise OSError("its jail did not start")
        alias = struct.pack("16s24s", b"lo:1", address(GUEST_ADDRESS))
        fcntl.ioctl(any_socket, _SIOCSIFADDR, alias)
        device, anywhere = ctypes.create_string_buffer(b"lo"), address("0.0.0.0")
        route = struct.pack("8x48sH30xP24x", anywhere * 3, _RTF_UP, ctypes.addressof(device))
        with suppress(FileExistsError):  # An earlier gateway's setup added it.
            fcntl.ioctl(any_socket, _SIOCADDRT, route)


def _listen() -> list[socket.socket]:
    datagrams = socket.socket(type=socket.SOCK_DGRAM)
    datagrams.bind(("", _DNS_PORT))
    return [socket.create_server(("", _TCP_PORT), backlog=512), datagrams]


def _set_sysctl(name: str, value: str) -> None:
    # In a container /proc/sys may be read-only.
    with suppress(OSError), open(f"/proc/sys/net/{name}", "w") as file:
        file.write(value)


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    helper, requests = _Helper(), socket.socket(fileno=0)
    while (message := socket.recv_fds(requests, 16, 2))[0]:
        verb, (namespace, reply), *_ = message
        if os.fork() == 0:
            with socket.socket(fileno=reply) as client:
                try:
                    opened = helper.serve(verb, namespace)
                    socket.send_fds(client, [b"ok"], [each.fileno() for each in opened])
                    for each in opened:  # Free the ports now: our exit can be slow.
                        each.close()
                except OSError as error:
                    client.send(str(error).encode())
            os._exit(0)
        os.close(namespace)
        os.close(reply)


if __name__ == "__main__":
    main()
