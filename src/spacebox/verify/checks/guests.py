"""Checks what root in a guest can see of the host, and of another guest."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from spacebox.client.sync import Sandbox
from spacebox.verify.checks import fixes
from spacebox.verify.context import CheckContext, check

# The virtio device ids for network, block, console, entropy and vsock.
_EXPECTED_DEVICES = {"0x0001", "0x0002", "0x0003", "0x0004", "0x0013"}
_SHARED_FILESYSTEMS = {"9p", "virtiofs", "nfs", "nfs4", "cifs"}
_DISKS = 3  # The tools drive, the template, and the sandbox's own disk.
_MARKER_DIRECTORIES = ("/", "/tmp/", "/dev/shm/")


@check("isolation.host", "A guest sees no file of the host's", fixes.GUESTS, needs_lab=False)
def host(ctx: CheckContext) -> None:
    box, name = ctx.shared.box, f"marker-{secrets.token_hex(8)}"
    home = ctx.server.paths.home
    markers = [home / name, ctx.jail(box).directory / name]
    for marker in markers:
        marker.touch()
    try:
        box.files.write(own := f"/tmp/{name}", "")
        found = box.run(["ls", own, *map(str, markers), f"/vm/{name}"], user="root").stdout
        ctx.control("a file of its own is found", own in found.splitlines())
        ctx.nothing("files planted on the host are not", {*found.splitlines()} - {own})
    finally:
        for marker in markers:
            marker.unlink()
    kinds = _words(box, "cut -d' ' -f3 /proc/mounts")
    ctx.nothing("no shared filesystem is mounted", _SHARED_FILESYSTEMS.intersection(kinds))
    devices = _words(box, "cat /sys/bus/virtio/devices/*/device")
    ctx.nothing("it has no device by which to mount one", {*devices} - _EXPECTED_DEVICES)
    ctx.expect(f"it has its {_DISKS} disks and no other", devices.count("0x0002"), _DISKS)


@check("isolation.neighbours", "A guest sees nothing of another", fixes.GUESTS, needs_lab=False)
def neighbours(ctx: CheckContext) -> None:
    """Create the second sandbox after the first is marked, to catch inherited state too."""
    with ExitStack() as stack:
        older = stack.enter_context(_marked(ctx.shared.box))
        newer = stack.enter_context(_marked(ctx.server.create()))
        for (box, own), (_, other) in ((older, newer), (newer, older)):
            ctx.control("its own three files and process are found", len(_traces(box, own)), 4)
            ctx.nothing("its neighbour's are not", _traces(box, other))


@contextmanager
def _marked(box: Sandbox) -> Iterator[tuple[Sandbox, str]]:
    mark = secrets.token_hex(8)
    files = " ".join(f"{directory}{mark}" for directory in _MARKER_DIRECTORIES)
    script = f"touch {files}; sync; echo; read _; rm {files}; : {mark}"
    process = box.start(script, user="root", stdin=True)
    next(iter(process))
    yield box, mark
    process.close_stdin()
    process.wait()


def _traces(box: Sandbox, mark: str) -> list[str]:
    files = " ".join(f"{directory}{mark}" for directory in _MARKER_DIRECTORIES)
    # The brackets keep the search from finding itself.
    return _words(box, f"ls {files}; grep -las '[:] {mark}' /proc/[0-9]*/cmdline")


def _words(box: Sandbox, script: str) -> list[str]:
    return box.run(script, user="root").stdout.split()
