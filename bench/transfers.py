"""Moving bytes, beside the same agent with no server, HTTP or TCP in front of it."""

import asyncio
import os
import subprocess
import time
from contextlib import closing

from bench.floor import bare_agent
from bench.report import at_least, compare, gibibyte
from spacebox.cli.bench.measurements import mib_per_second, transfers
from spacebox.model.ids import new_id
from spacebox.model.sandbox.commands import Command
from spacebox.model.sandbox.files import Download, Upload
from spacebox.model.sandbox.spec import MIB
from spacebox.node.agent.files import GuestFiles
from spacebox.node.agent.processes import GuestProcesses
from tests.support.home import Home

FILE = "/tmp/bench"
PROXIED = "A download through a preview URL"
SERVER = f"""
import os, socket
listener = socket.create_server(("127.0.0.1", 8000))
print("listening", flush=True)
while connection := listener.accept()[0]:
    with connection, open("{FILE}", "rb") as file:
        connection.recv(65536)
        size = os.path.getsize(file.name)
        connection.sendall(b"HTTP/1.1 200 OK\\r\\ncontent-length: %d\\r\\n\\r\\n" % size)
        connection.sendfile(file)
"""


def bare_transfers(agent, mib):
    files, block = GuestFiles(agent, "user"), os.urandom(MIB)

    async def blocks():
        for _ in range(mib):
            yield block

    async def download():
        return sum([len(piece) async for piece in files.download(Download(FILE))])

    async def output():
        sizes, flood = [], Command(["head", "-c", str(mib * MIB), "/dev/zero"])
        processes = GuestProcesses(agent, "user", {})
        await processes.run(new_id("proc"), flood, lambda data: sizes.append(len(data)))
        return sum(sizes)

    return [lambda: files.upload(Upload(FILE), blocks(), None), download, output, download]


async def beside_the_channel(home, mib, rounds):
    box = home.create()
    next(iter(box.start(["python3", "-c", SERVER])))
    curl = ["curl", "-fsS", "--noproxy", "*", "-o", "/dev/null", "-w", "%{size_download}"]
    curl.append(box.ports.open(8000, public=True).preview_url)
    works = transfers(box, mib) | {PROXIED: lambda: int(subprocess.check_output(curl))}
    async with bare_agent(home) as (_, agent):
        for (name, work), floor in zip(works.items(), bare_transfers(agent, mib), strict=True):
            ours, bare = [], []
            for _ in range(rounds):
                started = time.perf_counter()
                bare.append(await floor() / MIB / (time.perf_counter() - started))
                ours.append(await asyncio.to_thread(mib_per_second, work))
            target = at_least(0.7 if name == PROXIED else 0.8)
            compare(f"{name}, {mib} MiB", ours, "The bare channel", bare, target, "MiB/s")
    box.delete()


def run(scratch, quick):
    with closing(Home(scratch / "home").start()) as home:
        asyncio.run(beside_the_channel(home, 32 if quick else 256, 3))
        if not quick:
            with home.create() as box:
                for name, work in transfers(box, 1024).items():
                    gibibyte(f"through the server ({name.lower()})", home.process.pid, work)
