"""Secrets that the server keeps and its gateway injects."""

import builtins
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, Self

from spacebox.client.transport.api import Api, segment
from spacebox.client.transport.io import AsyncIo, Io


class AsyncCredential:
    """A stored secret. Its value can be replaced, but never read back."""

    _io: ClassVar[Io] = AsyncIo()

    def __init__(self, api: Api, body: Mapping[str, Any]) -> None:
        self.id: str = body["credential_reference_id"]
        self.hosts: builtins.list[str] | None = body["hosts"]
        self.created_at = datetime.fromisoformat(body["created_at"])
        self.updated_at = datetime.fromisoformat(body["updated_at"])
        self._api = api
        self._path = f"/credential-references/{self.id}"

    def __repr__(self) -> str:
        return f"<Credential {self.id}>"

    @classmethod
    async def create(
        cls,
        value: str,
        *,
        hosts: Sequence[str] | None = None,
        url: str | None = None,
        token: str | None = None,
    ) -> Self:
        """Store a secret. With `hosts` (names, or *.name), no policy can send it elsewhere."""
        api = Api(cls._io, url, token)
        return cls(api, await store(api, value, hosts, ephemeral=False))

    @classmethod
    async def connect(
        cls, credential_id: str, *, url: str | None = None, token: str | None = None
    ) -> Self:
        """Get a stored secret by its id."""
        api = Api(cls._io, url, token)
        return cls(api, await api.call("GET", f"/credential-references/{segment(credential_id)}"))

    @classmethod
    async def list(cls, *, url: str | None = None, token: str | None = None) -> builtins.list[Self]:
        """List the organization's stored secrets."""
        api = Api(cls._io, url, token)
        return [cls(api, each) for each in await api.list_all("/credential-references")]

    async def rotate(self, value: str) -> None:
        """Replace the secret's value. Running sandboxes use it from their next request."""
        rotated = await self._api.call("PUT", self._path, body={"value": value})
        self.updated_at = datetime.fromisoformat(rotated["updated_at"])

    async def delete(self) -> None:
        """Delete the secret. This fails while a sandbox's policy uses it."""
        await self._api.call("DELETE", self._path)


async def store(api: Api, value: str, hosts: Sequence[str] | None, *, ephemeral: bool) -> Any:
    if isinstance(hosts, str):
        hosts = [hosts]
    body = {
        "provider": "stored",
        "request_id": str(uuid.uuid4()),
        "value": value,
        "hosts": None if hosts is None else list(hosts),
        "ephemeral": ephemeral,
    }
    return await api.call("POST", "/credential-references", body=body)
