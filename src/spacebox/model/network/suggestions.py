"""Suggests the narrowest policy that allows a sandbox's recorded traffic."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from spacebox.model.network import hostnames
from spacebox.model.network.policy import (
    MAX_DESTINATIONS,
    WEB_PORTS,
    Destination,
    Egress,
    NetworkPolicy,
)
from spacebox.model.network.traffic import Contact

# The denials that one more allow rule would fix.
FIXABLE_DENIALS = ("not_allowed", "not_http", "unnamed_range")


def suggest(current: NetworkPolicy, contacts: Iterable[Contact], *, denied: bool) -> NetworkPolicy:
    """Keep the denials and credentials of `current`. With `denied`, allow denied traffic too."""
    found: list[Destination] = []
    for contact in sorted(contacts, key=lambda each: (each.host, each.port or 0)):
        wanted = contact.verdict != "denied" or (denied and contact.reason in FIXABLE_DENIALS)
        if wanted and contact.port:
            with suppress(ValueError):
                if (destination := _covering(current, contact)) not in found:
                    found.append(destination)
    egress = Egress(
        default_action="deny",
        allow=found[:MAX_DESTINATIONS],
        deny=current.egress.deny,
        allow_beats_deny=current.egress.allow_beats_deny,
    )
    return current.model_copy(update={"egress": egress})


def allow_flag(contact: Contact) -> str | None:
    """Return the value of `--allow` that would fix this denial, if there is one."""
    if contact.reason not in FIXABLE_DENIALS:
        return None
    if contact.port is None or (contact.port in WEB_PORTS and not _is_raw(contact)):
        return contact.host
    scheme = "tcp://" if _is_raw(contact) else ""
    return scheme + hostnames.join_authority(contact.host, contact.port)


def _is_raw(contact: Contact) -> bool:
    """Whether it was not HTTP. For an uninspected connection, only the port can tell."""
    opaque = contact.protocol in ("tcp", "tls") and contact.port not in WEB_PORTS
    return opaque or contact.reason == "not_http"


def _covering(current: NetworkPolicy, contact: Contact) -> Destination:
    host: dict[str, Any] = {"ip" if hostnames.as_address(contact.host) else "domain": contact.host}
    plain = Destination(
        **host, ports=[contact.port or 0], protocol="tcp" if _is_raw(contact) else None
    )
    exempt = any(map(plain.overlaps, current.tls_interception_exemptions))
    if plain.protocol or exempt or current.tls_interception == "off":
        return plain
    methods = list(contact.methods) if contact.methods else None
    return Destination(**host, ports=plain.ports, methods=methods, path_prefix=contact.path_prefix)
