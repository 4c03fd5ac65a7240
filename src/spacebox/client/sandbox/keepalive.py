"""The open request that keeps an ephemeral sandbox alive while this program runs."""

from spacebox.client.transport.api import Api, Backoff
from spacebox.client.transport.io import Background
from spacebox.model.errors import SpaceboxError


class Keepalive:
    def __init__(self, api: Api, sandbox_path: str) -> None:
        self._api = api
        self._path = f"{sandbox_path}/hold"
        self._task: Background | None = None
        self._is_opening = True

    async def start(self) -> None:
        self._task = task = self._api.io.spawn(self._keep_open())
        while self._is_opening:  # Wait, since the caller may block its event loop next.
            await task.join(0.002)

    def stop(self) -> None:
        if task := self._task:
            self._task = None
            task.cancel()

    async def _keep_open(self) -> None:
        backoff = Backoff(self._api)
        try:
            while True:
                try:
                    async with self._api.open("GET", self._path, events=True) as chunks:
                        async for _ in chunks:
                            self._is_opening = False
                            backoff.reset()
                    return
                except SpaceboxError as error:
                    await backoff.after(error)
        except SpaceboxError:
            return  # The sandbox was deleted, or the server has stayed unreachable.
        finally:
            self._is_opening = False
