"""What the server signs for a key: sandbox tokens, preview passes and upload URLs.

Each names the key that obtained it, and is valid only while that key is. Those that the first
release signed name none, so they are valid while every key that may have obtained them is.
"""

import hmac
import re
import uuid
from collections.abc import Collection
from typing import Literal

import attrs

from spacebox.control.accounts.revocations import depend_on_keys
from spacebox.model.errors import NotFoundError
from spacebox.model.ids import is_id
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import accounts, sandboxes, token_holders
from spacebox.util.vault import Vault

# Each key gets one token for all of a sandbox, and one for its ports.
TokenKind = Literal["sat", "trf"]

_SIGNATURE = re.compile(r"[0-9a-f]{64}")


@attrs.frozen(kw_only=True)
class Tokens:
    """An `accept` method returns the keys that the request then depends on, or none to refuse."""

    _database: Database
    _vault: Vault

    def fingerprint(self, text: str) -> str:
        """Hash with the server's secret key, so that nobody can guess the text from the result."""
        return self._vault.fingerprint(text)

    def sign(self, text: str, key_id: str) -> str:
        """64 hex digits: the key's UUID, and 128 bits that only this server can compute."""
        key = uuid.UUID(key_id.removeprefix("key_")).hex
        return key + self._vault.fingerprint(f"{key_id} {text}")[:32]

    async def accept(self, text: str, signature: str) -> list[str]:
        if not _SIGNATURE.fullmatch(signature):
            return []
        key_id = f"key_{uuid.UUID(signature[:32])}"
        if not is_same(signature, self.sign(text, key_id)):
            return []
        return _accepted(await self._database.read(accounts.if_all_valid, [key_id]))

    async def accept_legacy(self, organization_id: str, start: float, end: float) -> list[str]:
        """Accept a first-release token. Any key that was valid in that time may have got it."""
        return _accepted(
            await self._database.read(accounts.if_none_revoked_since, organization_id, start, end)
        )

    def for_sandbox(self, sandbox_id: str, kind: TokenKind, key_id: str) -> str:
        return f"{kind}_{self.sign(_subject(sandbox_id, kind), key_id)}"

    async def accept_for_sandbox(self, sandbox_id: str, kind: TokenKind, token: str) -> list[str]:
        def sharers(tx: Transaction) -> list[str]:
            if not sandboxes.state_of(tx, sandbox_id):
                raise NotFoundError("there is no such sandbox", resource="sandbox")
            return accounts.if_all_valid(tx, token_holders.sharing(tx, sandbox_id))

        if not token.startswith(f"{kind}_"):
            return []
        if is_same(token, self._shared(sandbox_id, kind)):
            return _accepted(await self._database.read(sharers))
        return await self.accept(_subject(sandbox_id, kind), token.removeprefix(f"{kind}_"))

    async def issued(self, sandbox_ids: Collection[str]) -> list[tuple[str, str]]:
        """Each access token that was given out for these sandboxes, after its sandbox's id."""
        holders = await self._database.read(token_holders.of_many, sandbox_ids)
        named = [(box, key_id) for box, key_id, _ in holders if is_id("key", key_id)]
        own = [(box, self.for_sandbox(box, "sat", key_id)) for box, key_id in named]
        shared = {box for box, _, is_shared in holders if is_shared}
        return own + [(box, self._shared(box, "sat")) for box in shared]

    def _shared(self, sandbox_id: str, kind: TokenKind) -> str:
        """The one token that the first release gave to every key."""
        return f"{kind}_{self._vault.fingerprint(_subject(sandbox_id, kind))}"


def is_same(offered: str, expected: str) -> bool:
    """Compare two strings in constant time."""
    return hmac.compare_digest(offered.encode(errors="replace"), expected.encode())


def _subject(sandbox_id: str, kind: TokenKind) -> str:
    return f"token {kind} {sandbox_id}"


def _accepted(key_ids: list[str]) -> list[str]:
    depend_on_keys(key_ids)
    return key_ids
