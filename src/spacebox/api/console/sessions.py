"""A browser's session, in three parts, all of which a request needs.

The cookie holds the API key, sealed. The database holds what unseals it, so any replica can serve
the session, and erasing that ends it. The page holds a token that names the session, in storage
that belongs to its origin alone. A cookie can't stand by itself: other ports of its host are sent
it, and other hosts of its site can plant one, and a guest's pages may be at either.
"""

import base64
import re
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from spacebox.control.accounts.keys import hash_secret
from spacebox.control.kv import KeyValueStore
from spacebox.model.errors import UnauthorizedError
from spacebox.util.vault import KEY_BYTES, Vault

SESSION_SECONDS = 12 * 3600

_TOKEN = re.compile(r"(org_[0-9a-f-]{36})\.[0-9a-f]{64}")


class SignedOutError(UnauthorizedError):
    def __init__(self) -> None:
        super().__init__("there is no session, or it has ended; sign in")


@dataclass(frozen=True)
class Sessions:
    kv: KeyValueStore

    async def begin(self, organization_id: str, key: str) -> tuple[str, str]:
        """The page's token and the cookie's value."""
        token, secret = f"{organization_id}.{secrets.token_hex(32)}", secrets.token_bytes(KEY_BYTES)
        record = {"seal": secret.hex(), "expires_at": time.time() + SESSION_SECONDS}
        await self.kv.put(*_record_key(token), record)
        return token, base64.b16encode(Vault(secret).seal(key, token)).decode()

    async def key(self, token: str, cookies: Iterable[str]) -> str:
        """Any of `cookies` may have been planted, so each is tried."""
        record = await self.kv.get(*_record_key(token))
        if record and record["expires_at"] > time.time():
            vault = Vault(bytes.fromhex(record["seal"]))
            for cookie in cookies:
                with suppress(ValueError):
                    if key := vault.open(base64.b16decode(cookie), token):
                        return key
        raise SignedOutError

    async def end(self, token: str) -> None:
        if await self.kv.get(*_record_key(token)):
            await self.kv.put(*_record_key(token), {})


def _record_key(token: str) -> tuple[str, str]:
    if (match := _TOKEN.fullmatch(token)) is None:
        raise SignedOutError
    return match[1], f"console {hash_secret(token)}"
