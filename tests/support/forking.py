"""Starts spacebox by forking a process that has imported it, which saves seconds each time."""

import atexit
import ctypes
import functools
import gc
import importlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import ExitStack, suppress
from dataclasses import astuple
from pathlib import Path

from spacebox.host import sockets
from spacebox.host.processes import ProcessId

_PR_SET_CHILD_SUBREAPER = 36
_NETWORK = "/proc/thread-self/ns/net"
_READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ")

_libc = ctypes.CDLL(None)
_first_network = os.open(_NETWORK, os.O_RDONLY)
_first_environment = dict(os.environ)


def can_fork(env, **options):
    """Whether a fork would behave as a new process does, with these options of `subprocess.run`."""
    changed = {name for name, _ in env.items() ^ _first_environment.items()}
    is_plain = options.keys() <= {"cwd", "timeout"}
    return is_plain and not any(name.startswith(_READ_AT_START) for name in changed)


class Forked:
    """`python -m MODULE ARGS`, for a module with a `main`, in the caller's network namespace.

    It has the basics of a Popen.
    """

    def __init__(self, module, args, *, env, stdout, stderr, stdin=None, cwd=None):
        self.returncode = None
        self._replies, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        request = {"module": module, "args": list(map(os.fspath, args)), "env": env}
        request["cwd"] = os.fspath(cwd or os.getcwd())
        with theirs, open(os.devnull) as nothing, open(_NETWORK) as network:
            fds = [each.fileno() for each in (stdin or nothing, stdout, stderr, network, theirs)]
            socket.send_fds(_fork_server(), [json.dumps(request).encode()], fds)
        self._process = ProcessId(*json.loads(self._replies.recv(1024)))
        self.pid = self._process.pid

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._replies], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            with self._replies:
                self.returncode = int(self._replies.recv(1024))
        return self.returncode

    def send_signal(self, number):
        self._process.send(number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run(module, args, *, env, input=b"", cwd=None, timeout=None):
    """As `subprocess.run`, with the output captured."""
    with ExitStack() as stack:
        stdin, stdout, stderr = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(3))
        os.pwrite(stdin.fileno(), input, 0)
        process = Forked(module, args, env=env, stdin=stdin, stdout=stdout, stderr=stderr, cwd=cwd)
        stack.callback(process.kill)
        code = process.wait(timeout)
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(args, code, stdout.read(), stderr.read())


@functools.cache
def _fork_server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        argv = [sys.executable, "-m", __name__, str(_first_network)]
        options = {"cwd": Path(__file__).parents[2], "env": _first_environment}
        process = subprocess.Popen(argv, stdin=theirs, pass_fds=[_first_network], **options)
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours


def _serve():
    """Until the test run ends, and then its children end too."""
    _enter_network(int(sys.argv[1]))  # Or we would keep the first caller's alive.
    os.close(_first_network)
    _preload()
    # It reaps the VMs of a server that has ended. A container's init can take seconds to.
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signals, wakeup = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGCHLD, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    requests, children = socket.socket(fileno=0), {}
    while True:
        if signals in select.select([requests, signals], [], [])[0]:
            os.read(signals, 4096)
            _reap(children)
            continue
        request, fds = sockets.receive_with_fds(requests, 2**20)
        if not request:
            for pid in children:
                os.kill(pid, signal.SIGTERM)
            os._exit(0)
        if (pid := os.fork()) == 0:
            _become(json.loads(request), *fds[:4])
        for fd in fds[:4]:
            os.close(fd)
        children[pid] = socket.socket(fileno=fds[4])
        children[pid].send(json.dumps(astuple(ProcessId.of(pid))).encode())


def _reap(children):
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if replies := children.pop(ended[0], None):
                with replies, suppress(ConnectionError):
                    replies.send(b"%d" % os.waitstatus_to_exitcode(ended[1]))


def _preload():
    from spacebox.store.connect import open_database

    for name in ("cli.main", "server.app", "server.shutdown", "config.loader", "client.public"):
        importlib.import_module(f"spacebox.{name}")
    with tempfile.TemporaryDirectory() as directory, open_database(Path(directory, "database")):
        pass  # For what a migration imports.
    gc.freeze()


def _enter_network(fd):
    if not os.path.samestat(os.fstat(fd), os.stat(_NETWORK)) and _libc.setns(fd, 0) != 0:
        raise OSError("could not enter the caller's network namespace")


def _become(request, stdin, stdout, stderr, network):
    code = 1
    try:
        for number, fd in enumerate((stdin, stdout, stderr)):
            os.dup2(fd, number)
        _enter_network(network)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.closerange(3, 2**16)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.chdir(request["cwd"])
        os.environ.clear()
        os.environ.update(request["env"])
        tempfile.tempdir = None
        sys.argv[1:] = request["args"]
        sys.orig_argv[1:] = ["-m", request["module"], *request["args"]]
        importlib.import_module(request["module"]).main()
        code = 0
    except SystemExit as stop:
        code = stop.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        atexit._run_exitfuncs()
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code if isinstance(code, int) else 1)


if __name__ == "__main__":
    _serve()
