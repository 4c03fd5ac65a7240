"""The gateway's entry point. The process keeps serving sandboxes across server restarts."""

import asyncio
import gc
import os
import socket
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import uvloop

from spacebox.gateway import control_protocol, fairness
from spacebox.gateway.control_protocol import REPLY, REQUEST, ControlRequest, Reply
from spacebox.gateway.dns.synthetic_ips import SyntheticIps
from spacebox.gateway.listener import Listener
from spacebox.gateway.policy import errors
from spacebox.gateway.records.journal import Journal
from spacebox.gateway.records.usage_counters import UsageCounters
from spacebox.gateway.sandbox_state import SandboxState
from spacebox.gateway.transport.certificates import CertificateAuthority
from spacebox.gateway.transport.dialer import Dialer
from spacebox.util.tasks import with_timeout

_FIRST_SERVER_SECONDS = 60


class Gateway:
    _dialer: Dialer

    def __init__(self, tasks: asyncio.TaskGroup) -> None:
        self._tasks = tasks
        self._decisions: Counter[str] = Counter()
        self.listeners: dict[str, tuple[Listener, asyncio.Task[None]]] = {}

    async def handle(self, request: ControlRequest, fds: Sequence[int]) -> Reply:
        match request:
            case control_protocol.Configure(operator):
                self._dialer = Dialer(operator)
                for listener, _ in self.listeners.values():
                    listener.sandbox.dialer = self._dialer
                    listener.sandbox.throttle.bytes_per_second = operator.bytes_per_second
                    await listener.enforce()
            case control_protocol.Attach():
                try:
                    self._attach(request, fds)
                except (OSError, ValueError) as error:
                    return Reply(problem=f"its files are damaged ({type(error).__name__})")
            case control_protocol.Update(key, egress):
                listener, _ = self.listeners[key]
                listener.sandbox.egress = egress
                await listener.enforce()
            case control_protocol.Detach(key):
                _, task = self.listeners.pop(key)
                task.cancel()
                await asyncio.wait([task])
            case control_protocol.Count(key):
                return Reply(counters=self.listeners[key][0].counters())
            case control_protocol.Report():
                return Reply(keys=tuple(self.listeners), decisions=dict(self._decisions))
        return Reply()

    def _attach(self, request: control_protocol.Attach, fds: Sequence[int]) -> None:
        with ExitStack() as stack:
            tcp, dns = (stack.enter_context(socket.socket(fileno=fd)) for fd in fds[:2])
            for fd in fds[2:]:
                stack.callback(os.close, fd)
            records = SyntheticIps(fds[2]), Journal(fds[3], self._decisions), UsageCounters(fds[4])
            listener = Listener(
                SandboxState(
                    request.egress, self._dialer, CertificateAuthority(request.authority), *records
                ),
                tcp,
                dns,
            )
            task, resources = self._tasks.create_task(listener.serve()), stack.pop_all()
        task.add_done_callback(lambda _: resources.close())
        self.listeners[request.key] = listener, task


async def _serve(server_socket: socket.socket) -> None:
    loop, version = asyncio.get_running_loop(), control_protocol.code_version()
    loop.set_task_factory(fairness.create_task)
    loop.set_exception_handler(
        lambda _, context: errors.report(context.get("exception") or OSError())
    )
    server_socket.setblocking(False)
    async with asyncio.TaskGroup() as tasks:
        gateway = Gateway(tasks)
        server, _ = await with_timeout(loop.sock_accept(server_socket), _FIRST_SERVER_SECONDS)
        while True:
            with server, suppress(ConnectionError):
                await control_protocol.send(server, version)
                while True:
                    payload, fds = await control_protocol.receive(server)
                    reply = await gateway.handle(REQUEST.validate_json(payload), fds)
                    await control_protocol.send(server, REPLY.dump_json(reply))
            if not gateway.listeners:
                return
            server, _ = await loop.sock_accept(server_socket)


def main() -> None:
    sys.unraisablehook = lambda _: None  # Python reports every non-ASCII SNI through this hook.
    sys.excepthook = lambda _, error, __: errors.report(error)
    gc.freeze()
    uvloop.run(_serve(socket.socket(fileno=control_protocol.LISTENER_FD)))
