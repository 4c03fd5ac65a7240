"""The gateway's process. It takes orders from one server after another, and serves on between."""

import asyncio
import gc
import os
import socket
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import uvloop

from spacebox.gateway import fairness, orders, refusals
from spacebox.gateway.certificates import Authority
from spacebox.gateway.dialler import Dialler
from spacebox.gateway.door import Door
from spacebox.gateway.journal import Journal
from spacebox.gateway.stand_ins import StandIns
from spacebox.gateway.tally import Tally
from spacebox.gateway.tenant import Tenant
from spacebox.model.tasks import in_time

_FIRST_SERVER_SECONDS = 60


class Gateway:
    _dialler: Dialler

    def __init__(self, tasks: asyncio.TaskGroup) -> None:
        self._tasks = tasks
        self._decisions: Counter[str] = Counter()
        self.doors: dict[str, tuple[Door, asyncio.Task[None]]] = {}

    async def obey(self, order: orders.Order, fds: Sequence[int]) -> orders.Reply:
        match order:
            case orders.Configure(operator):
                self._dialler = Dialler(operator)
                for door, _ in self.doors.values():
                    door.tenant.dialler = self._dialler
                    door.tenant.throttle.bytes_per_second = operator.bytes_per_second
                    await door.enforce()
            case orders.Attach():
                try:
                    self._attach(order, fds)
                except (OSError, ValueError) as error:
                    return orders.Reply(problem=f"its files are damaged ({type(error).__name__})")
            case orders.Update(key, grant):
                door, _ = self.doors[key]
                door.tenant.grant = grant
                await door.enforce()
            case orders.Detach(key):
                _, task = self.doors.pop(key)
                task.cancel()
                await asyncio.wait([task])
            case orders.Count(key):
                return orders.Reply(counters=self.doors[key][0].counters())
            case orders.Report():
                return orders.Reply(keys=tuple(self.doors), decisions=dict(self._decisions))
        return orders.Reply()

    def _attach(self, order: orders.Attach, fds: Sequence[int]) -> None:
        with ExitStack() as stack:
            listener, dns = (stack.enter_context(socket.socket(fileno=fd)) for fd in fds[:2])
            for fd in fds[2:]:
                stack.callback(os.close, fd)
            records = StandIns(fds[2]), Journal(fds[3], self._decisions), Tally(fds[4])
            door = Door(
                Tenant(order.grant, self._dialler, Authority(order.authority), *records),
                listener,
                dns,
            )
            task, resources = self._tasks.create_task(door.serve()), stack.pop_all()
        task.add_done_callback(lambda _: resources.close())
        self.doors[order.key] = door, task


async def _serve(listener: socket.socket) -> None:
    loop, version = asyncio.get_running_loop(), orders.code_version()
    loop.set_task_factory(fairness.create_task)
    loop.set_exception_handler(lambda _, said: refusals.report(said.get("exception") or OSError()))
    listener.setblocking(False)
    async with asyncio.TaskGroup() as tasks:
        gateway = Gateway(tasks)
        server, _ = await in_time(loop.sock_accept(listener), _FIRST_SERVER_SECONDS)
        while True:
            with server, suppress(ConnectionError):
                await orders.send(server, version)
                while True:
                    payload, fds = await orders.receive(server)
                    reply = await gateway.obey(orders.ORDER.validate_json(payload), fds)
                    await orders.send(server, orders.REPLY.dump_json(reply))
            if not gateway.doors:
                return
            server, _ = await loop.sock_accept(listener)


def main() -> None:
    sys.unraisablehook = lambda _: None  # Python reports each SNI that is not ASCII there.
    sys.excepthook = lambda _, error, __: refusals.report(error)
    gc.freeze()
    uvloop.run(_serve(socket.socket(fileno=orders.LISTENER_FD)))
