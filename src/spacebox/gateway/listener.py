"""Serves one sandbox's TCP and DNS sockets. The socket identifies the sandbox."""

import asyncio
import socket
from typing import Any, cast

from spacebox.gateway import fairness
from spacebox.gateway.dns import dns_server
from spacebox.gateway.flow import Flow
from spacebox.gateway.policy.decisions import Target
from spacebox.gateway.policy.errors import internal_error
from spacebox.gateway.sandbox_state import SandboxState
from spacebox.gateway.transport.streams import TcpStream
from spacebox.model.network.traffic import Counters
from spacebox.util.tasks import first_completed

_SO_ORIGINAL_DST = 80
_MAX_CONCURRENT_LOOKUPS = 64


class Listener(asyncio.DatagramProtocol):
    _datagrams: asyncio.DatagramTransport

    def __init__(self, sandbox: SandboxState, listener: socket.socket, dns: socket.socket) -> None:
        self.sandbox = sandbox
        self._listener = listener
        self._dns = dns
        self._write_paused = False
        self._accepted = self._denied = 0
        self._tasks = asyncio.TaskGroup()
        self._flows: dict[Flow, asyncio.Task[Any]] = {}
        self._queries: asyncio.Queue[tuple[bytes, Any]] = asyncio.Queue(_MAX_CONCURRENT_LOOKUPS)

    async def serve(self) -> None:
        """Serve until cancelled. Cancelling resets every connection."""
        fairness.current_share.set(fairness.Share())
        loop = asyncio.get_running_loop()
        transport, _ = await loop.create_datagram_endpoint(lambda: self, sock=self._dns.dup())
        try:
            async with self._tasks:
                await first_completed(self._accept(), self._answer_queries())
        finally:
            transport.abort()

    async def enforce(self) -> None:
        """Close every connection that the sandbox's rules now forbid, and wait until they end."""
        revoked = [task for flow, task in list(self._flows.items()) if flow.is_revoked()]
        for task in revoked:
            task.cancel()
        if revoked:
            await asyncio.wait(revoked)

    def counters(self) -> Counters:
        return Counters(
            tcp_active_connections=len(self._flows),
            tcp_total_connections=self._accepted,
            tcp_denied_connections=self._denied,
            bytes_forwarded=self.sandbox.throttle.total_bytes,
        )

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._datagrams = cast(asyncio.DatagramTransport, transport)

    def pause_writing(self) -> None:
        self._write_paused = True

    def resume_writing(self) -> None:
        self._write_paused = False

    def datagram_received(self, data: bytes, addr: Any) -> None:
        if not self._queries.full():  # Otherwise drop it: the guest will retry.
            self._queries.put_nowait((data, addr))

    async def _accept(self) -> None:
        self._listener.setblocking(False)
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:  # Usually we are out of descriptors.
                await asyncio.sleep(0.1)
            else:
                self._tasks.create_task(self._serve_connection(connection))

    async def _serve_connection(self, connection: socket.socket) -> None:
        try:
            original = connection.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)
            tcp = await TcpStream.over(connection, self.sandbox.throttle)
        except OSError:
            connection.close()
            return
        address, port = socket.inet_ntoa(original[4:8]), int.from_bytes(original[2:4])
        target = Target(self.sandbox.synthetic_ips.name_at(address) or address, port)
        flow = Flow(self.sandbox, tcp, target)
        self._flows[flow] = task = cast(asyncio.Task[Any], asyncio.current_task())
        tcp.on_reset = task.cancel
        self._accepted += 1
        try:
            await flow.run()
        finally:
            del self._flows[flow]
            self._denied += flow.denied

    async def _answer_queries(self) -> None:
        slots = asyncio.Semaphore(_MAX_CONCURRENT_LOOKUPS)
        while await slots.acquire():
            task = self._tasks.create_task(self._answer(*await self._queries.get()))
            task.add_done_callback(lambda _: slots.release())

    async def _answer(self, query: bytes, sender: Any) -> None:
        try:
            answer = await dns_server.respond(self.sandbox, query, datagram=True)
            if answer and not self._write_paused:
                self._datagrams.sendto(answer, sender)
        except Exception as error:
            self.sandbox.record_error(internal_error(error), protocol="dns", host="")
