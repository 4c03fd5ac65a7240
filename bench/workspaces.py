"""Rebuilding a template, creating from a large one, and downloading through a port."""

import asyncio
import subprocess
import time

from bench.report import rate, row, timed, verdict
from spacebox import Template
from spacebox.model.ids import new_id
from spacebox.model.settings import Settings
from spacebox.model.values import MIB, Command, Download
from spacebox.node.equipment import Workshop
from spacebox.node.files import GuestFiles
from spacebox.node.processes import GuestProcesses
from tests.support import Home

COMMAND = ["sh", "-c", "echo hi"]
DOCKERFILE = """FROM seed
WORKDIR /app
COPY --chown=user app.py .
RUN python3 -m compileall -q . && git init -q .
"""
SIZE_MIB = 128
FILE = "/dev/shm/file"
FILL = ["sh", "-c", f"head -c {SIZE_MIB}M /dev/zero > {FILE}"]
SERVER = f"""
import socket
listener = socket.create_server(("127.0.0.1", 8000))
print("listening", flush=True)
while connection := listener.accept()[0]:
    with connection, open("{FILE}", "rb") as file:
        connection.recv(65536)
        connection.sendall(b"HTTP/1.1 200 OK\\r\\ncontent-length: {SIZE_MIB * MIB}\\r\\n\\r\\n")
        connection.sendfile(file)
"""


def rebuild(where, context):
    (context / "app.py").write_text("print('hello')\n")
    (context / "Dockerfile").write_text(DOCKERFILE)
    first, *again = (timed(lambda: Template.build("app", context, **where)) for _ in range(8))
    print(f"{'first build':<44}{first * 1000:9.1f} ms")
    verdict(row("unchanged rebuild", again) / (first * 1000), "under 0.05")


def large_template(home, where, context):
    with (context / "ballast").open("wb") as file:  # Random, so that the image is as large.
        subprocess.run(["head", "-c", "2G", "/dev/urandom"], stdout=file, check=True)
    (context / "Dockerfile").write_text("FROM seed\nCOPY ballast /\n")
    assert Template.build("large", context, **where).artifact_size_bytes > 2**31
    times = {"large": [], "seed": []}
    for _ in range(16):
        for template, samples in times.items():
            started = time.perf_counter()
            with home.create(template=template) as box:
                box.run(COMMAND).check()
                samples.append(time.perf_counter() - started)
    ours = row("create + first command, 2 GiB template", times["large"][1:])
    verdict(ours / row("the same from seed", times["seed"][1:]), "at most 1.2")


async def proxied_download(home):
    """The floor reads the same file straight from an agent, with no server, HTTP or TCP."""
    box = home.create()
    box.run(FILL).check()
    next(iter(box.start(["python3", "-c", SERVER])))
    url = box.ports.open(8000, public=True).preview_url
    curl = ["curl", "-fsS", "--noproxy", "*", "-o", "/dev/null", url]
    workshop, ours, bare = Workshop(home.paths, Settings()), [], []
    equipment = await asyncio.to_thread(workshop.equip)
    files, shape = equipment.assets.files("seed"), workshop.settings.default_shape
    async with workshop.bench.guest(equipment.runtime, files, shape, 180) as (_, agent):
        await agent.initialise(new_id("sbx"), "", workshop.settings)
        await GuestProcesses(agent, "user", {}).run("fill", Command(FILL))
        for _ in range(8):
            started = time.perf_counter()
            pieces = GuestFiles(agent, "user").download(Download(FILE))
            assert sum([len(piece) async for piece in pieces]) == SIZE_MIB * MIB
            bare.append(SIZE_MIB / (time.perf_counter() - started))
            ours.append(SIZE_MIB / timed(lambda: subprocess.run(curl, check=True)))
    ratio = rate("download through a preview URL", ours[1:], "MiB/s")
    verdict(ratio / rate("the bare agent channel", bare[1:], "MiB/s"), "at least 0.7")


def run(scratch, quick):
    home = Home(scratch / "workspaces").start()
    where = {"url": home.url, "token": home.token}
    (context := scratch / "context").mkdir()
    try:
        asyncio.run(proxied_download(home))
        rebuild(where, context)
        if not quick:
            large_template(home, where, context)
    finally:
        home.close()
