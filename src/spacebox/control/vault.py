"""Seals secrets with a key that is kept apart from the database."""

import hmac
import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

KEY_BYTES = 32

_FORMAT = b"\x01"
_NONCE_BYTES = 12


class Vault:
    def __init__(self, key: bytes) -> None:
        self._cipher = AESGCM(hmac.digest(key, b"seal", "sha256"))
        self._fingerprint_key = hmac.digest(key, b"fingerprint", "sha256")

    def seal(self, secret: str, credential_id: str) -> bytes:
        """It opens only as that credential, so rows can't be swapped."""
        nonce = os.urandom(_NONCE_BYTES)
        return (
            _FORMAT + nonce + self._cipher.encrypt(nonce, secret.encode(), credential_id.encode())
        )

    def open(self, sealed: bytes, credential_id: str) -> str | None:
        """None if it is damaged, or was sealed with another key."""
        nonce, content = sealed[1 : 1 + _NONCE_BYTES], sealed[1 + _NONCE_BYTES :]
        try:
            return self._cipher.decrypt(nonce, content, credential_id.encode()).decode()
        except (InvalidTag, ValueError):
            return None

    def fingerprint(self, text: str) -> str:
        """Keyed, so that a stolen database offers no way to test guesses."""
        return hmac.digest(self._fingerprint_key, text.encode(), "sha256").hex()
