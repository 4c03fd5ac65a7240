"""Connections to a sandbox's ports, through its agent."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from spacebox.guest import wire
from spacebox.model.errors import ConflictError, UpstreamError
from spacebox.node.agent.client import Agent, Reply, pad


class _Read(Reply):
    ended: bool


@dataclass
class GuestTunnel:
    agent: Agent
    name: str
    _reading: asyncio.Future[wire.Frame] | None = None

    async def read(self) -> bytes:
        while True:
            asked = time.monotonic()
            self._reading = self._reading or self._ask()
            frame = await self.agent.outcome(self._reading)
            if self.agent.parse(_Read, frame.header).ended:
                return b""
            if frame.data:
                self._reading = self._ask()  # The guest reads on while our caller sends this.
                return frame.data
            self._reading = None
            await pad(asked)

    async def write(self, data: bytes) -> None:
        try:
            await self.agent.write_all("tunnel_write", data, None, name=self.name)
        except ConflictError as error:
            if error.details.get("reason") != "stdin_closed":
                raise
            raise UpstreamError("the sandbox's server closed the connection") from None

    async def end_writing(self) -> None:
        await self.agent.call("tunnel_end", name=self.name)

    def _ask(self) -> asyncio.Future[wire.Frame]:
        return self.agent.link.send("tunnel_read", name=self.name)


@dataclass(frozen=True)
class GuestPorts:
    agent: Agent

    @asynccontextmanager
    async def connect(self, port: int) -> AsyncIterator[GuestTunnel]:
        with self.agent.open_handle("tunnel_close", "name") as name:
            await self.agent.call("tunnel", name=name, port=port)
            yield GuestTunnel(self.agent, name)
