"""How this host reaches the outside, read from its settings and files for the gateway."""

import base64
import ipaddress
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from spacebox.config.settings import Settings
from spacebox.gateway.policy.operator import Operator, Proxy
from spacebox.model.errors import HostError
from spacebox.model.network import hostnames
from spacebox.model.sandbox.spec import MIB


def operator_rules(
    settings: Settings, environ: Mapping[str, str], api_port: int, roots: str
) -> Operator:
    pins = _hosts_file() | {name: tuple(found) for name, found in settings.egress_hosts.items()}
    chosen = [hostnames.split_authority(each) for each in settings.egress_resolvers]
    return Operator(
        api_port=api_port,
        synthetic_range=settings.egress_synthetic_range,
        max_connections=settings.egress_max_connections,
        max_names=settings.egress_max_names,
        bytes_per_second=settings.egress_mib_per_second * MIB,
        allow_ranges=tuple(settings.egress_allow_ranges),
        pins=pins,
        mirrors=tuple(map(hostnames.split_authority, settings.egress_mirrors)),
        resolvers=tuple((host, port or 53) for host, port in chosen) or _system_resolvers(),
        roots=roots,
        proxy=proxy_from(environ),
    )


def proxy_from(environ: Mapping[str, str]) -> Proxy | None:
    text = (environ.get("HTTPS_PROXY") or environ.get("https_proxy") or "").strip()
    if not text:
        return None
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        host = hostnames.canonical_host(url.hostname or "")
        port = url.port or {"http": 80, "https": 443}[url.scheme]
        tls = {"http": False, "https": True}[url.scheme]
    except (ValueError, KeyError):
        # Going round it would break the operator's rule, so there is no carrying on.
        raise HostError("HTTPS_PROXY must be an http:// or https:// URL, or unset") from None
    login = f"{unquote(url.username or '')}:{unquote(url.password or '')}".encode()
    authorization = f"Basic {base64.b64encode(login).decode()}" if url.username else None
    bypassed_names, bypassed_ranges = [], []
    for entry in (
        (environ.get("NO_PROXY") or environ.get("no_proxy") or "").replace(",", " ").split()
    ):
        try:
            bypassed_ranges.append(ipaddress.ip_network(entry.strip("[]"), strict=False))
        except ValueError:
            bypassed_names.append(entry.lower().removeprefix("*.").strip("."))
    return Proxy(
        host=host,
        port=port,
        tls=tls,
        authorization=authorization,
        bypassed_names=tuple(bypassed_names),
        bypassed_ranges=tuple(bypassed_ranges),
    )


def _hosts_file() -> dict[str, tuple[hostnames.Address, ...]]:
    found: dict[str, tuple[hostnames.Address, ...]] = {}
    for first, *aliases in _rows("/etc/hosts"):
        for alias in aliases:
            with suppress(ValueError):
                name, address = hostnames.canonical_name(alias), ipaddress.ip_address(first)
                found[name] = (*found.get(name, ()), address)
    return found


def _system_resolvers() -> tuple[tuple[str, int], ...]:
    rows = _rows("/etc/resolv.conf")
    listed = [row[1] for row in rows if row[0] == "nameserver" and row[1:]]
    return tuple((each, 53) for each in listed if hostnames.as_address(each)) or (
        ("127.0.0.1", 53),
    )


def _rows(path: str) -> Iterator[list[str]]:
    with suppress(OSError):
        for line in Path(path).read_text(errors="replace").splitlines():
            if words := line.partition("#")[0].split():
                yield words
