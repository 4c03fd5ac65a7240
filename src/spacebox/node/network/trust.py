"""Which certificates the gateway and the guests trust."""

import os
import re
import ssl
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import certifi

from spacebox.gateway.transport import certificates
from spacebox.guest.net import trust_paths
from spacebox.host import files
from spacebox.model.errors import HostError

AUTHORITY = "authority.pem"
_SYSTEM_BUNDLES = (trust_paths.BUNDLE, "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")
_DISTRIBUTED_ROOTS = Path("/usr/share/ca-certificates/mozilla")
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


@dataclass(frozen=True)
class Roots:
    """Root certificates, as PEM."""

    # The roots that a server's certificate must chain to.
    upstream: str
    # Those of them that are not public, and so must be added in a guest.
    extra: str

    @classmethod
    def of_host(cls, environ: Mapping[str, str]) -> Self:
        system = next(filter(os.path.exists, _SYSTEM_BUNDLES), certifi.where())
        ours = _read([Path(system)])
        if chosen := environ.get("SSL_CERT_FILE"):
            if not (added := _read([Path(chosen)])):
                raise HostError(f"SSL_CERT_FILE names no file of PEM certificates: {chosen}")
            ours |= added
        public = _read([Path(certifi.where()), *_DISTRIBUTED_ROOTS.glob("*.crt")])
        return cls("".join(sorted(ours)), "".join(sorted(ours - public)))

    def for_guest(self, directory: Path) -> str:
        """Return what the guest in `directory` must trust: its own CA, and the extra roots."""
        return certificates.certificate_of(authority_in(directory)) + self.extra


def authority_in(directory: Path) -> str:
    """Return the CA, with its key, of the sandbox in `directory`. Make it if there is none."""
    with suppress(FileNotFoundError, ValueError):
        certificates.certificate_of(found := (directory / AUTHORITY).read_text())
        return found
    made = certificates.new_authority()
    # If a power cut loses it, the guest boots again anyway, and is given the next one.
    files.write_atomic(directory / AUTHORITY, made.encode(), durable=False)
    return made


def _read(paths: Iterable[Path]) -> set[str]:
    found = set()
    for path in paths:
        with suppress(OSError):
            for block in _CERTIFICATE.findall(path.read_text(errors="replace")):
                with suppress(ValueError):
                    found.add(ssl.DER_cert_to_PEM_cert(ssl.PEM_cert_to_DER_cert(block)))
    return found
