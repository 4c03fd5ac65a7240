"""The short way to write a destination, as in `--allow "GET https://example.com/docs"`.

This only splits the text. `policy.Destination` checks the parts, on the server.
"""

import ipaddress
import re
from collections.abc import Mapping
from typing import Any

_FORM = re.compile(
    r"(?:(?P<methods>[A-Za-z-]+(?:\s*,\s*[A-Za-z-]+)*)\s+)?"
    r"(?:(?P<scheme>[A-Za-z]+)://)?"
    r"(?P<host>\[[^\]]+\]|[0-9.]+/[0-9]+(?=:|$)|[^\s:/,]+)"
    r"(?::(?P<ports>[0-9]{1,5}(?:,[0-9]{1,5})*))?"
    r"(?P<path>/\S*)?"
)
_DEFAULT_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}


def destination(short: str | Mapping[str, Any]) -> dict[str, Any]:
    """Expand a destination to its long form. Raises ValueError."""
    if not isinstance(short, str):
        return dict(short)
    text = short.strip()
    if text.startswith("@"):
        return {"profile": text[1:]}
    address = _host(text)
    if "ip" in address or "cidr" in address:
        return address
    match = _FORM.fullmatch(text)
    scheme = (match["scheme"] or "").lower() if match else ""
    if match is None or scheme not in ("", "tcp", *_DEFAULT_PORTS):
        raise ValueError(
            f"{text!r} is not a destination; write HOST, *.HOST, HOST:PORT, tcp://HOST:PORT, "
            "https://HOST/PATH, an address, a CIDR range or @PROFILE"
        )
    long = _host(match["host"].strip("[]"))
    if match["ports"]:
        long["ports"] = [int(port) for port in match["ports"].split(",")]
    elif scheme in _DEFAULT_PORTS:
        long["ports"] = [_DEFAULT_PORTS[scheme]]
    if scheme == "tcp" or (scheme and ("ip" in long or "cidr" in long)):
        long["protocol"] = "tcp" if scheme == "tcp" else "http"
    if match["methods"]:
        long["methods"] = [method.strip() for method in match["methods"].split(",")]
    if match["path"] not in (None, "/"):
        long["path_prefix"] = match["path"]
    return long


def _host(text: str) -> dict[str, Any]:
    try:
        ipaddress.ip_network(text, strict=False)
    except ValueError:
        return {"wildcard_domain" if text.startswith("*") else "domain": text}
    return {"cidr" if "/" in text else "ip": text}
