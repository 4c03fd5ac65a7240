"""Encrypts (seals) secrets with a key that is kept outside the database."""

import hmac
import json
import os
from base64 import b64decode, b64encode
from functools import cached_property

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from spacebox.model.errors import FailedPreconditionError

KEY_BYTES = 32

_FORMAT = b"\x01"
_NONCE_BYTES = 12


class Vault:
    def __init__(self, key: bytes) -> None:
        self._cipher = AESGCM(hmac.digest(key, b"seal", "sha256"))
        self._fingerprint_key = hmac.digest(key, b"fingerprint", "sha256")
        self._env_key = hmac.digest(key, b"env", "sha256")

    @cached_property
    def env(self) -> "EnvVault":
        return EnvVault(self._env_key)

    def seal(self, secret: str, credential_id: str) -> bytes:
        """Encrypt a secret, bound to its credential's id so that rows can't be swapped."""
        nonce = os.urandom(_NONCE_BYTES)
        ciphertext = self._cipher.encrypt(nonce, secret.encode(), credential_id.encode())
        return _FORMAT + nonce + ciphertext

    def open(self, sealed: bytes, credential_id: str) -> str | None:
        """Decrypt a secret. Returns None if it is damaged or was sealed with another key."""
        nonce, content = sealed[1 : 1 + _NONCE_BYTES], sealed[1 + _NONCE_BYTES :]
        try:
            return self._cipher.decrypt(nonce, content, credential_id.encode()).decode()
        except (InvalidTag, ValueError):
            return None

    def fingerprint(self, text: str) -> str:
        """Hash with a key, so that a stolen database can't be used to test guesses."""
        return hmac.digest(self._fingerprint_key, text.encode(), "sha256").hex()


class EnvVault:
    """Seals environment variables. Its key opens no other secret, so nodes may hold it."""

    def __init__(self, key: bytes) -> None:
        self.key = key
        self._vault = Vault(key)

    def seal(self, env: dict[str, str]) -> str:
        """Encrypt `env`. An empty one becomes "", so that it never depends on the key."""
        return b64encode(self._vault.seal(json.dumps(env), "env")).decode() if env else ""

    def open(self, sealed: str) -> dict[str, str]:
        text = self._vault.open(b64decode(sealed), "env") if sealed else "{}"
        if text is None:
            raise FailedPreconditionError(
                "the server's secret key does not open this `env`; start the server with the key "
                "that sealed it (secret-key in the home, or secret_key_file)",
                reason="wrong_secret_key",
            )
        env: dict[str, str] = json.loads(text)
        return env
