"""Identities that follow from a secret, so that nobody need issue or renew a certificate."""

import hmac
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

# Peers are told apart by their root, never by their address.
PEER_NAME = "spacebox.invalid"

_PEM = serialization.Encoding.PEM


@dataclass(frozen=True)
class Identity:
    """All who hold the secret have the same root, and each has a key of its own under it."""

    root: bytes
    certificate: bytes
    key: bytes

    @classmethod
    def of(cls, secret: bytes, purpose: str) -> Self:
        # One byte short, so that it is always below the curve's order.
        seed = hmac.digest(secret, f"tls {purpose}".encode(), "sha256")[:31]
        root_key = ec.derive_private_key(int.from_bytes(seed) + 1, ec.SECP256R1())
        key = ec.generate_private_key(ec.SECP256R1())

        def issue(name: str, to: ec.EllipticCurvePrivateKey) -> bytes:
            return (
                x509.CertificateBuilder()
                .issuer_name(_name(purpose))
                .subject_name(_name(name))
                .public_key(to.public_key())
                .serial_number(x509.random_serial_number())
                .not_valid_before(datetime(2000, 1, 1, tzinfo=UTC))
                .not_valid_after(datetime(2200, 1, 1, tzinfo=UTC))
                .add_extension(x509.BasicConstraints(to is root_key, None), critical=True)
                .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
                .sign(root_key, hashes.SHA256())
                .public_bytes(_PEM)
            )

        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        return cls(issue(purpose, root_key), issue(PEER_NAME, key), key.private_bytes(_PEM, *plain))


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])
