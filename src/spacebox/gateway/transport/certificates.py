"""Each sandbox's certificate authority, and the gateway's side of TLS with a guest."""

import functools
import hashlib
import os
import ssl
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from spacebox.gateway.policy.errors import MalformedError
from spacebox.gateway.transport.streams import Stream
from spacebox.model.network import hostnames

_ISSUER = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "spacebox gateway")])
# The CA's file name in an OpenSSL directory: a hash of the lower-case issuer, minus its header.
LINK_NAME = f"{hashlib.sha1(_ISSUER.public_bytes()[2:]).digest()[3::-1].hex()}.0"

_PEM = serialization.Encoding.PEM
# A guest's clock may lag for a moment after a restore.
_BACKDATING = timedelta(days=30)
_MAX_CONTEXTS = 64
_MAX_HELLO_BYTES = 64 * 1024


def new_authority() -> str:
    """Create a CA, and return its certificate followed by its key, as PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = (
        _builder(_ISSUER, key, key, timedelta(days=20 * 365))
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_key_usage(signs_certificates=True), critical=True)
        .sign(key, hashes.SHA256())
    )
    return _as_pem(certificate, key).decode()


def certificate_of(authority: str) -> str:
    """Return the CA's certificate without its key. Raises ValueError if the CA is damaged."""
    if not authority.endswith("-----END PRIVATE KEY-----\n"):
        raise ValueError("the key is missing")
    return x509.load_pem_x509_certificate(authority.encode()).public_bytes(_PEM).decode()


class CertificateAuthority:
    def __init__(self, authority: str) -> None:
        key = serialization.load_pem_private_key(authority.encode(), None)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        self._key = key
        self._contexts: dict[tuple[str, int], ssl.SSLContext] = {}

    def context_for(self, host: str) -> ssl.SSLContext:
        key = host, int(time.time() // 86400)
        context = self._contexts.pop(key, None) or self._issue(host)
        self._contexts[key] = context
        if len(self._contexts) > _MAX_CONTEXTS:
            del self._contexts[next(iter(self._contexts))]
        return context

    def _issue(self, host: str) -> ssl.SSLContext:
        key, address = ec.generate_private_key(ec.SECP256R1()), hostnames.as_address(host)
        subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, host[-64:])])
        alternative = x509.IPAddress(address) if address else x509.DNSName(host)
        certificate = (
            _builder(subject, key, self._key, timedelta(days=60))
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_key_usage(signs_certificates=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.SubjectAlternativeName([alternative]), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.num_tickets = 0
        context.set_alpn_protocols(["h2", "http/1.1"])
        with open(os.memfd_create("certificate"), "wb", buffering=0) as file:
            file.write(_as_pem(certificate, key))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context


async def peek_server_name(stream: Stream) -> str | None:
    """Return the SNI of the incoming ClientHello, without consuming any bytes."""
    reader, seen = HelloReader(), bytearray()
    while not reader.done:
        if not (data := await stream.read()):
            raise ConnectionResetError("the connection closed during the TLS handshake")
        seen += data
        reader.feed(data)
        if len(seen) > _MAX_HELLO_BYTES and not reader.done:
            raise MalformedError("the TLS ClientHello is too large")
    stream.unread(bytes(seen))
    return reader.server_name


class HelloReader:
    """Parses a ClientHello with OpenSSL, by starting a handshake and aborting it at the SNI."""

    def __init__(self) -> None:
        self._incoming = ssl.MemoryBIO()
        self._tls = _peeking_context().wrap_bio(self._incoming, ssl.MemoryBIO(), server_side=True)
        self.done = False
        self.server_name: str | None = None

    def feed(self, data: bytes) -> None:
        self._incoming.write(data)
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return
        except ssl.SSLError:
            self.done = True
        with suppress(KeyError, ValueError):
            sent = vars(self._tls)["sent_name"]
            self.server_name = None if sent is None else hostnames.canonical_host(sent)
            return
        raise MalformedError("the TLS ClientHello or its server name is malformed")


@functools.cache
def _peeking_context() -> ssl.SSLContext:
    def record_name(tls: object, name: str | None, _: ssl.SSLContext) -> int:
        vars(tls)["sent_name"] = name
        return ssl.ALERT_DESCRIPTION_ACCESS_DENIED

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = record_name
    return context


def _builder(
    subject: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    issuer_key: ec.EllipticCurvePrivateKey,
    lifetime: timedelta,
) -> x509.CertificateBuilder:
    """Start a certificate, with the key identifiers that strict verifiers (Python 3.13) need."""
    now = datetime.now(UTC)
    issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key())
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(_ISSUER)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _BACKDATING)
        .not_valid_after(now + lifetime)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(issuer_id, critical=False)
    )


def _key_usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )


def _as_pem(certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey) -> bytes:
    pkcs8, plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return certificate.public_bytes(_PEM) + key.private_bytes(_PEM, pkcs8, plain)
