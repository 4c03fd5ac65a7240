"""API keys. They are long and random, so a plain hash is enough to keep them out of the store."""

import hashlib
import re
import secrets
from dataclasses import dataclass

from spacebox.model.errors import InvalidRequestError, NotFoundError, UnauthorizedError
from spacebox.model.keys import PREFIX
from spacebox.store import accounts
from spacebox.store.accounts import ApiKey
from spacebox.store.database import Database

DEFAULT_ORGANIZATION = "default"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")


def hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


@dataclass(frozen=True)
class Keys:
    database: Database

    async def authenticate(self, key: str) -> str:
        """The id of the key's organization."""
        if organization_id := await self.database.read(accounts.owner_of, hash_secret(key)):
            return organization_id
        raise UnauthorizedError("the API key is wrong or revoked")

    async def is_the_operators(self, organization_id: str) -> bool:
        name = await self.database.read(accounts.organization_name, organization_id)
        return name == DEFAULT_ORGANIZATION

    async def create(self, organization: str, name: str) -> tuple[ApiKey, str]:
        """Returns the secret too, which is never seen again."""
        for field, value in (("organization", organization), ("name", name)):
            if not _NAME.fullmatch(value):
                message = f"{field} must be 1 to 64 letters, digits, dots, dashes or underscores"
                raise InvalidRequestError(message, field=field)
        secret = f"{PREFIX}{secrets.token_hex(32)}"
        key = await self.database.write(accounts.add_key, organization, name, hash_secret(secret))
        return key, secret

    async def all(self) -> list[ApiKey]:
        return await self.database.read(accounts.keys)

    async def revoke(self, key_id: str) -> None:
        if not await self.database.write(accounts.revoke_key, key_id):
            raise NotFoundError("there is no such key", resource="key")
