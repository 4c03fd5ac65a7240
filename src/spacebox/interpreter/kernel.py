"""Starts one Jupyter kernel, talks to it over its two sockets, and says why it died."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import zmq
from jupyter_client.connect import write_connection_file
from jupyter_client.session import Session

from .wire import Json, RequestError

_START_SECONDS = 300
# A kernel drops messages that don't fit, so this is how far a slow reader may fall behind.
_QUEUED_MESSAGES = 100_000
_LAUNCHER = str(Path(__file__).parents[1] / "launch.py")
_OUT_OF_MEMORY = (
    "the kernel ran out of memory; `spacebox resize SANDBOX --memory SIZE` gives the sandbox more "
    "from its next boot"
)


class Kernel:
    def __init__(self, language: str, cwd: str) -> None:
        # Held by the thread that is using the sockets.
        self.lock = threading.Lock()
        self.was_shut_down = False
        self._ready = False
        self._kills_before = _oom_kills()
        self._directory = tempfile.mkdtemp(prefix="kernel-", dir="/run")
        self._session = Session(key=os.urandom(16).hex().encode())
        file, endpoints = write_connection_file(
            f"{self._directory}/connection.json",
            ip=f"{self._directory}/socket",
            transport="ipc",
            key=self._session.key,
        )
        self._process = subprocess.Popen(
            [sys.executable, "-P", _LAUNCHER, f"{language}_kernel", "-f", file],
            cwd=cwd,
            # JPY_PARENT_PID makes the kernel exit when we do.
            env=os.environ | {"JPY_PARENT_PID": str(os.getpid()), "PWD": cwd},
            stdin=subprocess.DEVNULL,
            # The kernel would echo all that its children print.
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        with suppress(OSError):  # When memory runs out, a kernel should be killed before we are.
            Path(f"/proc/{self._process.pid}/oom_score_adj").write_text("100")
        self.pidfd = os.pidfd_open(self._process.pid)
        self.shell = _connect(zmq.DEALER, f"ipc://{endpoints['ip']}-{endpoints['shell_port']}")
        self.iopub = _connect(zmq.SUB, f"ipc://{endpoints['ip']}-{endpoints['iopub_port']}")
        self.iopub.subscribe(b"")

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def exit_reason(self) -> tuple[str, str]:
        """Return the name and the value of the error to report."""
        code = self._process.wait()
        if self.was_shut_down:
            return "KernelRestartedError", "the context was restarted or deleted"
        if code == -signal.SIGKILL and _oom_kills() > self._kills_before:
            return "OutOfMemoryError", _OUT_OF_MEMORY
        how = f"exited with code {code}" if code >= 0 else f"was killed by signal {-code}"
        return "KernelDiedError", f"the kernel {how}"

    def wait_until_ready(self) -> None:
        """Ping until output arrives: it is lost until our subscription has reached the kernel."""
        deadline = time.monotonic() + _START_SECONDS
        while not self._ready:
            self.send("kernel_info_request", {})
            while not self.shell.poll(500):
                if not self.alive or time.monotonic() > deadline:
                    self.signal(signal.SIGKILL)
                    why = self.exit_reason()[1]
                    raise RequestError("upstream_error", f"the kernel did not start: {why}")
            self.receive(self.shell)
            self._ready = bool(self.iopub.poll(200))
        self._kills_before = _oom_kills()

    def send(self, kind: str, content: Json, metadata: Json | None = None) -> str:
        message = self._session.msg(kind, content, metadata=metadata)
        self._session.send(self.shell, message)
        return str(message["header"]["msg_id"])

    def receive(self, socket: "zmq.Socket[bytes]") -> Json | None:
        _, message = self._session.recv(socket, zmq.NOBLOCK)
        return message

    def signal(self, number: int) -> None:
        if self.alive:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def shut_down(self) -> None:
        self.was_shut_down = True
        self.signal(signal.SIGKILL)
        with self.lock:
            self._process.wait()
            self.shell.close()
            self.iopub.close()
            os.close(self.pidfd)
            shutil.rmtree(self._directory, ignore_errors=True)


def _connect(kind: int, address: str) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.linger, socket.rcvhwm = 0, _QUEUED_MESSAGES
    socket.connect(address)
    return socket


@cache
def _cgroup() -> Path:
    name = Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip()
    return Path(f"/sys/fs/cgroup{name}")


def disable_group_oom_kill() -> None:
    """Let running out of memory kill one kernel. By default the agent's whole command is killed."""
    with suppress(OSError):
        (_cgroup() / "memory.oom.group").write_text("0")


def _oom_kills() -> int:
    try:
        return int((_cgroup() / "memory.events").read_text().split("\noom_kill ")[1].split()[0])
    except OSError:
        return 0
