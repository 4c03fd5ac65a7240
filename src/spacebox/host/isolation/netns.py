"""Sets up a jail's network namespace: it has no route out, and all traffic goes to two sockets."""

import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress

from spacebox.host import sockets
from spacebox.host.isolation import netns_helper
from spacebox.host.processes import ProcessId
from spacebox.host.setup import apparmor, requirements
from spacebox.model.errors import HostError

_TIMEOUT_SECONDS = 60


class _Helper:
    """The netns_helper process. It is started on first use, and exits when we do."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def request(self, verb: str, namespace: int) -> list[int]:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours:
            with theirs, self._lock:
                socket.send_fds(self._requests(), [verb.encode()], [namespace, theirs.fileno()])
            ours.settimeout(_TIMEOUT_SECONDS)
            reply, fds = sockets.receive_with_fds(ours, 1024)
        if reply != b"ok":
            raise OSError(reply.decode(errors="replace") or "the kernel may lack nftables")
        return fds

    def _requests(self) -> socket.socket:
        if self._running and self._running[0].poll() is not None:
            self._running[1].close()
            self._running = None
        if self._running is None:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            argv = [sys.executable, "-I", "-S", netns_helper.__file__]
            with theirs:
                process = subprocess.Popen(
                    argv,
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    cwd="/",
                    start_new_session=True,
                )
            self._running = process, ours
        return self._running[1]


_helper = _Helper()


def obstacle() -> tuple[str, str] | None:
    """Return why guests can't have a network here, and the fix."""
    if not os.path.exists(netns_helper.TUN):
        return f"{netns_helper.TUN} does not exist", "sudo modprobe tun"
    if not os.access(netns_helper.TUN, os.R_OK | os.W_OK):
        return f"this user may not open {netns_helper.TUN}", requirements.setup_for_this_user()
    try:
        with open(os.devnull, "rb") as no_namespace:
            for fd in _helper.request("try", no_namespace.fileno()):
                os.close(fd)
    except OSError as error:
        if apparmor.restricts() and not apparmor.command_prefix():
            return str(error), requirements.setup_for_this_user()
        return str(error), "run `spacebox setup`, on a kernel that has nftables with NAT"
    return None


def add_tap(process: ProcessId) -> None:
    """Create the tap in the process's namespace. Blocks briefly."""
    _run_in_namespace(process, "tap")


def listen(process: ProcessId) -> list[int]:
    """Open sockets that get all TCP and DNS traffic of the guest, or without a tap, of the program.

    Any earlier sockets must be closed first. Blocks briefly.
    """
    return _run_in_namespace(process, "listen")


def _run_in_namespace(process: ProcessId, verb: str) -> list[int]:
    try:
        with suppress(FileNotFoundError), open(f"/proc/{process.pid}/ns/net", "rb") as namespace:
            if process.exists():  # Confirms that the pid wasn't reused before the open.
                return _helper.request(verb, namespace.fileno())
        raise OSError("its VMM has ended")
    except OSError as error:
        raise HostError(f"the VM's network could not be set up: {error}") from error
