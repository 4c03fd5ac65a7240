"""Streams the changes to a sandbox's files."""

from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any, Self

from spacebox.client.results import FileEvent
from spacebox.client.transport import sse
from spacebox.client.transport.api import Api, Backoff, error_from
from spacebox.model.errors import SpaceboxError, UnavailableError


class AsyncWatch:
    """An iterator of file changes. It ends when the path is removed or the watch is closed."""

    def __init__(self, api: Api, session_path: str, path: str) -> None:
        self._api = api
        self._session_path = session_path
        self._path = path
        self._events = self._stream_events()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> FileEvent:
        async for event in self._events:
            if event["type"] == "file_event":
                return FileEvent(event["path"], event["kind"])
            if event["type"] == "resync_required":
                return FileEvent(self._path, "resync")
        raise StopAsyncIteration

    async def close(self) -> None:
        """Stop watching, and end the iteration."""
        with suppress(SpaceboxError):
            await self._api.call_once("DELETE", self._session_path)
        with suppress(RuntimeError):  # Another task is reading, and the server ends its stream.
            await self._events.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _connect(self) -> None:
        await anext(self._events)

    async def _stream_events(self) -> AsyncGenerator[dict[str, Any], None]:
        backoff, headers = Backoff(self._api), dict[str, str]()
        while True:
            parser, path = sse.Parser(), f"{self._session_path}/events"
            try:
                async with self._api.open("GET", path, events=True, headers=headers) as chunks:
                    # After a reconnect, the server reports the gap.
                    headers = {"last-event-id": "0"}
                    async for chunk in chunks:
                        backoff.reset()
                        for _, event in parser.feed(chunk):
                            if event["type"] == "error":
                                raise error_from(event)
                            if event["type"] == "closed":
                                return
                            yield event
                raise UnavailableError("the watch's stream ended")
            except SpaceboxError as error:
                await backoff.after(error)
