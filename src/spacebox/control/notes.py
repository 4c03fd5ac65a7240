"""What an API must remember between two requests of one client. A note lasts a day."""

from dataclasses import dataclass
from typing import Any

from spacebox.store import notes
from spacebox.store.database import Database

NOTE_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Notes:
    database: Database

    async def put(self, organization_id: str, key: str, value: dict[str, Any]) -> None:
        await self.database.write(notes.put, organization_id, key, value)

    async def get(self, organization_id: str, key: str) -> dict[str, Any] | None:
        return await self.database.read(notes.get, organization_id, key)
