"""Runs one piece of code in a kernel, and passes on what comes of it."""

import math
import select
import signal
import time

import zmq

from . import events
from .kernel import Kernel
from .wire import Client, Json

# An interrupt that comes between two steps of the kernel's is ignored, so it is repeated.
_INTERRUPT_SECONDS = 5
_STUBBORN_SECONDS = 30
# After its reply, a kernel that has not said it is idle by now has had to drop that message.
_QUIET_SECONDS = 5
_LOST = "it is restarted, and its state is lost"


class Execution:
    def __init__(self, kernel: Kernel, client: Client, request: Json) -> None:
        self._kernel = kernel
        self._client = client
        self._request = request
        self._timeout = request.get("timeout") or math.inf
        self._id = ""
        self._begun = self._replied = self._idle = False
        self._stopping_since: float | None = None
        self._interrupted_at = -math.inf

    def run(self) -> None:
        asked = time.monotonic()
        while not self._kernel.turn.acquire(timeout=0.25):
            if select.select([self._client.connection], [], [], 0)[0]:
                return None
            if time.monotonic() - asked > self._timeout:
                return self._fail("TimeoutError", "the context was busy, so the code did not run")
        try:
            left = self._timeout - (time.monotonic() - asked)
            if self._kernel.alive:
                self._kernel.wait_until_ready()
                self._follow(time.monotonic() + left)
            self._explain_the_end()
        finally:
            self._kernel.turn.release()

    def _follow(self, deadline: float) -> None:
        kernel, client, request = self._kernel, self._client, self._request
        content = {"code": request["code"], "silent": request.get("silent", False)}
        content |= {"allow_stdin": False, "stop_on_error": False}
        surroundings = {name: request[name] for name in ("identity", "env", "once")}
        self._id = kernel.send("execute_request", content, {"spacebox": surroundings})
        poller, connection = zmq.Poller(), client.connection.fileno()
        for source in (kernel.iopub, kernel.shell, kernel.ended_fd, connection):
            poller.register(source, zmq.POLLIN)
        heard = time.monotonic()
        while not self._idle:
            client.flush()
            ready = dict(poller.poll(1000 * min(1, max(deadline - time.monotonic(), 0.05))))
            if connection in ready:  # The host sends nothing after its request.
                client.gone = True
                poller.unregister(connection)
            if kernel.shell in ready and (reply := kernel.receive(kernel.shell)):
                self._replied |= self._is_ours(reply)
                heard = time.monotonic()
            if kernel.iopub in ready:
                self._take_output()
                heard = time.monotonic()
            elif kernel.ended_fd in ready or (
                self._replied and time.monotonic() - heard > _QUIET_SECONDS
            ):
                return
            if (client.gone or time.monotonic() > deadline) and not (self._idle or self._replied):
                self._stop()

    def _take_output(self) -> None:
        for _ in range(100):
            if self._idle or (message := self._kernel.receive(self._kernel.iopub)) is None:
                return
            if not self._is_ours(message):
                continue
            kind, content = message["msg_type"], message["content"]
            self._begun |= kind == "execute_input"
            self._idle = kind == "status" and content["execution_state"] == "idle"
            if not (kind == "error" and self._stopping_since):
                events.pass_on(self._client, kind, content)

    def _is_ours(self, message: Json) -> bool:
        return bool(message["parent_header"].get("msg_id") == self._id)

    def _stop(self) -> None:
        now = time.monotonic()
        self._stopping_since = self._stopping_since or now
        if now - self._stopping_since > _STUBBORN_SECONDS:
            self._kernel.signal(signal.SIGKILL)
        elif self._begun and now - self._interrupted_at > _INTERRUPT_SECONDS:
            self._interrupted_at = now
            self._kernel.signal(signal.SIGINT)

    def _explain_the_end(self) -> None:
        late = f"the code ran for more than {self._timeout:g} s"
        if self._stopping_since and self._kernel.alive:
            self._fail("TimeoutError", f"{late}, and was interrupted")
        elif self._stopping_since:
            self._fail("TimeoutError", f"{late}, and the kernel ignored interrupts; {_LOST}")
        elif not self._kernel.alive:
            name, why = self._kernel.cause_of_death()
            self._fail(name, why if self._kernel.dismissed else f"{why}; {_LOST}")

    def _fail(self, name: str, value: str) -> None:
        events.error(self._client, name, value)
