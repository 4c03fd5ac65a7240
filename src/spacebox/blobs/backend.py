"""What storage asks of S3 or a folder. Each call is one attempt."""

from collections.abc import AsyncGenerator
from typing import Protocol


class TransientError(Exception):
    """Worth another attempt."""


class RefusedError(Exception):
    """Another attempt would end the same way."""


class Backend(Protocol):
    async def put(self, key: str, data: bytes) -> None:
        """Atomic and durable."""

    async def get(self, key: str, limit: int) -> bytes | None:
        """Read an object, or return None. One longer than `limit` comes back empty."""

    async def delete(self, keys: list[str]) -> None: ...

    def pages(self, folder: str) -> AsyncGenerator[dict[str, float], None]:
        """The keys under it at any depth, with when each was written."""
