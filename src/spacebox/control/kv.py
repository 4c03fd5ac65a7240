"""What an API must remember between two requests of one client. A note lasts a day."""

from typing import Any

import attrs

from spacebox.store.database import Database
from spacebox.store.queries import kv

NOTE_SECONDS = 24 * 3600


@attrs.frozen(kw_only=True)
class KeyValueStore:
    _database: Database

    async def put(self, organization_id: str, key: str, value: dict[str, Any]) -> None:
        await self._database.write(kv.put, organization_id, key, value)

    async def get(self, organization_id: str, key: str) -> dict[str, Any] | None:
        return await self._database.read(kv.get, organization_id, key)
