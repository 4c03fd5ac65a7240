"""Runs in a guest, as root, and makes the socket calls that it is sent on standard input."""

import errno
import fcntl
import functools
import json
import os
import socket
import ssl
import struct
import sys

SECONDS = 120
sockets: dict[int, socket.socket] = {}


@functools.cache
def context(alpn: tuple[str, ...]) -> ssl.SSLContext:
    """Return a context that is as strict as Python 3.13's, and uses the default trust store."""
    tls = ssl.create_default_context()
    tls.verify_flags |= ssl.VERIFY_X509_STRICT
    tls.set_alpn_protocols(alpn)
    return tls


def register(connection: socket.socket) -> int:
    connection.settimeout(SECONDS)
    sockets[connection.fileno()] = connection
    return connection.fileno()


def resolve(name: str) -> list[str]:
    return sorted({str(each[4][0]) for each in socket.getaddrinfo(name, 0)})


def connect(host: str, port: int) -> int:
    return register(socket.create_connection((host, port), SECONDS))


def datagrams(host: str, port: int, source_port: int, protocol: int) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    endpoint = socket.socket(family, socket.SOCK_RAW if protocol else socket.SOCK_DGRAM, protocol)
    endpoint.bind(("", source_port))
    endpoint.connect((host, port))
    return register(endpoint)


def udp_over_ipv6(address: str, port: int, mac: str) -> None:
    """Send a raw Ethernet frame, because the guest has IPv6 turned off."""
    ips = b"".join(socket.inet_pton(socket.AF_INET6, each) for each in ("2600:1::77", address))
    checksum = -int.from_bytes(ips + struct.pack(">5H", 8, 17, port, port, 8)) % 0xFFFF
    packet = struct.pack(">IHBB", 6 << 28, 8, 17, 64) + ips
    packet += struct.pack(">4H", port, port, 8, checksum)
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as raw:
        raw.sendto(packet, ("eth0", 0x86DD, 0, 0, bytes.fromhex(mac.replace(":", ""))))


def inject(device: str, packets: list[str]) -> None:
    """Write IP packets, given in hex, to a tun device, for the guest's kernel to forward."""
    set_interface, tun_without_header = 0x4004_54CA, 0x1001
    with open("/dev/net/tun", "r+b", buffering=0) as tun:
        fcntl.ioctl(tun, set_interface, struct.pack("16sH22x", device.encode(), tun_without_header))
        for packet in packets:
            tun.write(bytes.fromhex(packet))


def start_tls(number: int, name: str | None, alpn: list[str]) -> str:
    """Start TLS on a connection, and return the certificate's issuer."""
    tls = context(tuple(alpn))
    tls.check_hostname = bool(name)
    sockets[number] = secured = tls.wrap_socket(
        sockets.pop(number), server_hostname=name, suppress_ragged_eofs=False
    )
    return str((secured.getpeercert() or {})["issuer"][0][0][1])


def send(number: int, text: str) -> None:
    sockets[number].sendall(text.encode("latin-1"))


def receive(number: int, size: int) -> str:
    return sockets[number].recv(size).decode("latin-1")


def drain(number: int) -> tuple[int, bool]:
    """Read to the end. Return the number of bytes, and whether the close was clean."""
    total = 0
    try:
        while data := sockets[number].recv(2**20):
            total += len(data)
    except (ConnectionResetError, ssl.SSLEOFError):
        return total, False
    return total, True


def shut(number: int) -> None:
    socket.socket.shutdown(sockets[number], socket.SHUT_WR)


def close_all() -> None:
    while sockets:
        sockets.popitem()[1].close()


if __name__ == "__main__":
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            reply = {"value": globals()[name](*arguments)}
        except ssl.SSLCertVerificationError as error:
            reply = {"errno": errno.EKEYREJECTED, "text": str(error)}
        except (ssl.SSLError, socket.gaierror) as error:
            reply = {
                "errno": errno.ECONNRESET if isinstance(error, ssl.SSLError) else 0,
                "text": str(error),
            }
        except OSError as error:
            reply = {"errno": error.errno or errno.ETIMEDOUT, "text": str(error)}
        os.write(1, json.dumps(reply).encode() + b"\n")
