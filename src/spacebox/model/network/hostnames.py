"""Parses host names into one canonical form, which policy matching and dialing both use."""

import ipaddress
import re
from ipaddress import IPv4Address, IPv6Address

Address = IPv4Address | IPv6Address

_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
# The C library reads a name that ends like this as an address: 0x7f.1, 2130706433.
_NUMBER = re.compile(r"(?:.*\.)?(?:[0-9]+|0x[0-9a-f]*)")
_AUTHORITY = re.compile(r"(?:\[([0-9A-Fa-f.]*:[0-9A-Fa-f:.]*)\]|([^:\[\]]+))(?::([0-9]{1,5}))?")


def canonical_name(text: str) -> str:
    """Return the name in lower case with no final dot. Reject what could be read as an address."""
    if not text.isascii():
        raise ValueError("a host name must be ASCII; write an international one as xn--...")
    name = text.lower().removesuffix(".")
    if len(name) > 253 or not _NAME.fullmatch(name) or _NUMBER.fullmatch(name):
        raise ValueError("it must be a host name such as example.com, with no scheme, port or path")
    return name


def canonical_pattern(text: str) -> str:
    """Normalize a name, or a pattern `*.name` that matches every name below it."""
    return f"*.{canonical_name(text[2:])}" if text.startswith("*.") else canonical_name(text)


def matches(pattern: str, name: str) -> bool:
    return name.endswith(pattern[1:]) if pattern[0] == "*" else name == pattern


def as_address(host: str) -> Address | None:
    if ":" not in host and not host[-1:].isdigit():  # Avoids a slow exception for most names.
        return None
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def canonical_host(text: str) -> str:
    """Normalize a name or an address."""
    address = None if "%" in text else as_address(text)
    return str(address) if address else canonical_name(text)


def split_authority(text: str) -> tuple[str, int | None]:
    """Parse `HOST` or `HOST:PORT`, with an IPv6 address in brackets."""
    match = _AUTHORITY.fullmatch(text)
    if match is None or (match[3] and not 0 < int(match[3]) < 65536):
        raise ValueError("it must be HOST or HOST:PORT")
    return canonical_host(match[1] or match[2]), int(match[3]) if match[3] else None


def join_authority(host: str, port: int | None) -> str:
    host = f"[{host}]" if ":" in host else host
    return host if port is None else f"{host}:{port}"


def split_endpoint(text: str) -> tuple[str, int]:
    """Parse a socket's `HOST:PORT`, which may have port 0 or a host such as `0` or `127.1`."""
    host, _, port = text.rpartition(":")
    host = host.strip("[]")
    if ":" in host and not as_address(host):
        raise ValueError("must be HOST:PORT, with an IPv6 address in brackets, such as [::1]:8080")
    if not host or re.search(r"[/\s]", host) or not port.isdecimal() or int(port) > 65535:
        raise ValueError("must be HOST:PORT, such as 127.0.0.1:8080")
    return host, int(port)


def is_loopback(host: str) -> bool:
    address = as_address(host)
    return address.is_loopback if address else host.lower().removesuffix(".") == "localhost"
