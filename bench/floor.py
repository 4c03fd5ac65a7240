"""The floor: the same base snapshot and agent under a bare VMM, with no jail, server or SDK."""

import asyncio
import json
import os
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

from spacebox.config.loader import read_settings
from spacebox.guest import wire
from spacebox.host import files
from spacebox.model.ids import new_id
from spacebox.node.host_assets import AssetBuilder
from spacebox.node.storage import drives
from spacebox.runtime.microvm.qemu_command import AGENT_FD, MONITOR_FD
from spacebox.verify.lab.namespaces import Namespace


def _restore(host, shape, base, place, stack):
    """Returns a socket to the agent of a restored QEMU."""
    files.copy_sparse(base / "disk", place / "disk")
    # QEMU opens it for writing, but maps it privately; this copy is the bench's own.
    backend = f"memory-backend-file,share=off,mem-path={place.parent / 'memory'}"
    monitor, agent = (socket.socketpair() for _ in range(2))
    assets, spec = host.assets, drives.instance_spec(place, shape)
    paths = {name: assets.system / name for name in host.runtime.layout.system}
    paths |= {spec.image.name: assets.image("seed"), spec.disk.name: spec.disk.file}
    argv = [*host.runtime.command.argv(spec, backend), "-incoming", "defer"]
    text = "\0".join(argv)
    for name, path in paths.items():
        text = text.replace(f"/vm/{name}", str(path))
    for number, pair in ((MONITOR_FD, monitor), (AGENT_FD, agent)):
        text = text.replace(f"fd={number},server=on,wait=off", f"fd={pair[1].fileno()}")
        for end in pair:
            stack.enter_context(end)
    devices = stack.enter_context((base / "devices").open("rb"))
    fds = [monitor[1].fileno(), agent[1].fileno(), devices.fileno()]
    vmm = subprocess.Popen(text.split("\0"), stdin=subprocess.DEVNULL, pass_fds=fds)
    stack.callback(vmm.wait)
    stack.callback(vmm.kill)
    for pair in (monitor, agent):  # Or we would wait for ever on a QEMU that has failed.
        pair[1].close()
    shared = {"capabilities": [{"capability": "x-ignore-shared", "state": True}]}
    for command, arguments in (
        ("qmp_capabilities", {}),
        ("migrate-set-capabilities", shared),
        ("migrate-incoming", {"uri": f"fd:{devices.fileno()}"}),
    ):
        monitor[0].sendall(json.dumps({"execute": command, "arguments": arguments}).encode())
    next(line for line in monitor[0].makefile() if '"RESUME"' in line)
    return agent[0]


def _first_command(connection, argv):
    connection.sendall(wire.encode(0, {"op": "hello", "nonce": "floor"}))
    command = {"argv": argv, "cwd": None, "env": {}, "user": "user", "timeout": None}
    start = {"op": "start", "process": "p", "stdin": False, "linger": True, **command}
    connection.sendall(wire.encode(1, start))
    decoder, seen, marker = wire.Decoder(padded=False), b"", wire.resync_marker("floor")
    while marker not in seen:
        seen += connection.recv(65536)
    decoder.feed(seen.partition(marker)[2])
    while True:
        while (frame := decoder.next_frame()) is None:
            decoder.feed(connection.recv(65536))
        assert "error" not in frame.header, frame.header
        if frame.header.get("exit"):
            return
        if frame.id:
            after = frame.header.get("last_seq", 0)
            output = {"op": "output", "process": "p", "reader": "r", "after": after}
            connection.sendall(wire.encode(2, output))


def asset_builder(home):
    """Uses the settings of the home's server, so that the floor runs on the same accelerator."""
    return AssetBuilder(home.paths, read_settings(home.paths.settings, home.env, {}))


class Floor:
    def __init__(self, home, directory):
        builder = asset_builder(home)
        host, shape = builder.build(), builder.settings.default_shape
        self._host, self._shape, self._directory = host, shape, directory
        self._base = asyncio.run(host.bases.get("seed", shape))
        files.copy_sparse(self._base / "memory", directory / "memory")

    def restore_and_run(self, argv):
        """Milliseconds. Unlike a sandbox, this clone gets no fresh randomness, clock or name."""
        with ExitStack() as stack:
            place = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=self._directory)))
            # Its tap must not be made on the host, nor meet another VM's.
            namespace = Namespace()
            stack.callback(os.close, namespace.fd)
            stack.enter_context(namespace.entered())
            started = time.perf_counter()
            _first_command(_restore(self._host, self._shape, self._base, place, stack), argv)
            return (time.perf_counter() - started) * 1000


@asynccontextmanager
async def bare_agent(home):
    """A jailed guest, and the link to it with nothing in front."""
    builder = asset_builder(home)
    host = await asyncio.to_thread(builder.build)
    assets, shape = host.assets, builder.settings.default_shape
    async with builder.scratch.guest(
        host.runtime, assets.system, assets.image("seed"), shape, 180
    ) as (machine, agent):
        agent.set_identity(new_id("sbx"), builder.settings, "")
        await agent.wait_for_identity()
        yield machine, agent
