"""The process that holds one guest, and takes the place of its VMM.

It is a process, and not an object in the server, so that it outlives the server as a VM does.
"""

import json
import os
import select
import socket
import time
from contextlib import suppress

from tests.support.in_memory.guest import state
from tests.support.in_memory.guest.agent import Agent

# Two listening sockets, and a pidfd of the test run, with which every guest ends.
MONITOR_FD, AGENT_FD, OWNER_FD = 3, 4, 5


def main(options):
    options = json.loads(options)
    if not os.read(0, 1):  # The server died before it recorded us.
        return
    os.chdir(options["directory"])  # Which may be renamed later.
    if child := os.fork():  # A jail's program is the child of its first process.
        os.close(MONITOR_FD)
        os.close(AGENT_FD)
        os.waitpid(child, 0)
    else:
        memory = options["memory"]
        guest = state.load(memory) if memory else state.Guest(options["shape"])
        Machine(guest, paused=options["paused"]).serve()
    os._exit(0)


class Machine:
    def __init__(self, guest, *, paused):
        self._guest, self._agent, self._paused = guest, Agent(guest), paused
        self._monitor = socket.socket(fileno=MONITOR_FD)
        self._listener = socket.socket(fileno=AGENT_FD)
        self._link = None

    def serve(self):
        while True:
            before, ran = time.monotonic(), not self._paused
            ready = self._wait()
            self._guest.clock += time.monotonic() - before if ran else 0
            if OWNER_FD in ready:
                return
            if self._monitor in ready:
                self._obey()
            elif self._listener in ready:
                self._use(self._listener.accept()[0])
            elif self._link in ready:
                self._exchange()

    def _wait(self):
        reading, writing, seconds = [OWNER_FD, self._monitor], [], None
        if not self._paused:
            if (due := self._agent.run()) is not None:
                seconds = min(max(due - self._guest.clock, 0), 3600)
            reading += filter(None, (self._listener, self._link))
            writing = [self._link] if self._link and self._agent.unsent else []
        readable, writable, _ = select.select(reading, writing, [], seconds)
        return readable + writable

    def _use(self, link):
        if self._link:
            self._link.close()
        self._link = link

    def _exchange(self):
        try:
            with suppress(BlockingIOError):
                if not (data := self._link.recv(2**20, socket.MSG_DONTWAIT)):
                    raise ConnectionResetError
                self._agent.receive(data)
            with suppress(BlockingIOError):
                del self._agent.unsent[: self._link.send(self._agent.unsent, socket.MSG_DONTWAIT)]
        except ConnectionError:
            self._use(None)

    def _obey(self):
        with self._monitor.accept()[0] as connection, suppress(ConnectionError):
            stored = 0
            match connection.recv(1024).decode().split():
                case ["pause" | "resume" as order]:
                    self._paused = order == "pause"
                case ["store", name]:
                    stored = state.store(name, self._guest)
            connection.sendall(json.dumps({"paused": self._paused, "stored": stored}).encode())
