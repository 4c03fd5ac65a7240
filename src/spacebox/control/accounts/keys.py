"""API keys. They are long and random, so a plain hash is enough to keep them out of the store."""

import hashlib
import secrets

import attrs

from spacebox.control.accounts.organizations import check_name
from spacebox.control.accounts.revocations import depend_on_keys
from spacebox.model.accounts import KEY_PREFIX, ApiKey, Caller
from spacebox.model.errors import NotFoundError, UnauthorizedError
from spacebox.model.ids import check_id
from spacebox.store.database import Database
from spacebox.store.queries import accounts

DEFAULT_ORGANIZATION = "default"


def hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


@attrs.frozen(kw_only=True)
class Keys:
    _database: Database

    async def identify(self, key: str) -> Caller:
        """Find a key's owner. This is never cached, so a revocation applies at once everywhere."""
        if caller := await self._database.read(accounts.caller, hash_secret(key)):
            depend_on_keys([caller.key_id])
            return caller
        raise UnauthorizedError("the API key is wrong or revoked")

    async def create(
        self, organization: str, name: str, *, admin: bool = False
    ) -> tuple[ApiKey, str]:
        """Returns the secret too, which is never seen again."""
        names = check_name(organization, "organization"), check_name(name, "name")
        secret = f"{KEY_PREFIX}{secrets.token_hex(32)}"
        return await self._database.write(
            accounts.add_key, *names, hash_secret(secret), admin
        ), secret

    async def all(self, organization: str | None = None) -> list[ApiKey]:
        if organization is not None:
            check_name(organization, "organization")
        return await self._database.read(accounts.keys, organization)

    async def revoke(self, key_id: str, organization: str | None = None) -> None:
        """Given an organization, only if the key is one of its own."""
        check_id("key", key_id, "key_id")
        if not await self._database.write(accounts.revoke_key, key_id, organization):
            raise NotFoundError("there is no such key", resource="key")
