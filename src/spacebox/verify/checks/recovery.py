"""What a sandbox outlasts. Only the private instance's processes are killed, each by its id."""

import os
import signal
from pathlib import Path

from spacebox.model.errors import SpaceboxError
from spacebox.node.storage import snapshot_format
from spacebox.runtime.base import DEVICES, DISK, PAGES
from spacebox.verify.checks import fixes
from spacebox.verify.checks.canary import BEARER, new_canary
from spacebox.verify.context import Bench, check, error_of, wait_until
from spacebox.verify.lab.world import ALLOWED, FORBIDDEN

_LINES = 20_000
_DAMAGED_BYTE = 100


@check("recovery.suspend", "A sandbox wakes as it was suspended", fixes.RECOVERY, needs_lab=False)
def suspend(bench: Bench) -> None:
    box = bench.server.create()
    keeper = box.start("read -r first; echo; read -r second; echo $first $second", stdin=True)
    keeper.write("before\n")
    next(iter(keeper))
    box.run("echo disk > unsynced; echo memory > /dev/shm/file").check()
    vmm = bench.vmm(box)
    box.suspend()
    bench.control("its VMM has ended", (box.info.state, vmm.exists()), ("suspended", False))
    box.wake()
    kept = box.run("cat unsynced /dev/shm/file").stdout
    if bench.expect("its unsynced file and its memory are kept", kept, "disk\nmemory\n"):
        keeper.write("after\n")
        bench.expect("its process carries on", keeper.wait().stdout, "before after\n")


@check("recovery.server", "Commands outlive a killed server", fixes.RECOVERY, needs_lab=False)
def server(bench: Bench) -> None:
    box = bench.server.create()
    vmm, killed = bench.vmm(box), bench.server.process
    command = box.start(f"seq {_LINES}; read _; seq {_LINES + 1} {2 * _LINES}; exit 6", stdin=True)
    outputs = iter(command)
    text = next(outputs).text
    bench.server.kill()
    bench.control("the server was killed", killed.returncode, -signal.SIGKILL)
    bench.server.start()
    if bench.expect("the next one finds it running", box.refresh().state, "running"):
        bench.expect("it is the same VMM", bench.vmm(box) == vmm)
        command.write("\n")
        text += "".join(output.text for output in outputs)
        whole = "".join(f"{n}\n" for n in range(1, 2 * _LINES + 1))
        bench.expect("no output is lost or repeated", text == whole)
        bench.expect("the exit code arrives", command.wait().exit_code, 6)


@check("recovery.gateway", "A killed gateway comes back with the same rules", fixes.RECOVERY)
def gateway(bench: Bench) -> None:
    lab, guest, canary = bench.lab, bench.guest, new_canary()
    guest.allow(ALLOWED, secrets={f"TOKEN@{ALLOWED}": canary})
    (stand_in,) = guest.resolve(ALLOWED)
    (killed := bench.gateway()).send(signal.SIGKILL)
    wait_until("the gateway has ended", lambda: not killed.exists())
    wait_until(
        "another listens", lambda: not error_of(lambda: guest.connect(stand_in, 80), OSError)
    )
    bench.control("it is a new process", bench.gateway() != killed)
    reply = guest.connect(stand_in, 443, sni=ALLOWED).request("/", ALLOWED, **BEARER)
    bench.expect("an address that the guest looked up before still works", reply.status, 200)
    bench.expect("the secret is still brokered", bool(lab.a.saw(canary)))
    bench.refused("a forbidden host", guest.get(f"http://{FORBIDDEN}"), "not_allowed")
    bench.nothing("the forbidden server saw no connection", lab.f.connections)


@check("recovery.vmm", "A killed VMM ends its own sandbox alone", fixes.RECOVERY, needs_lab=False)
def vmm(bench: Bench) -> None:
    bystander, box = bench.resident.box, bench.server.create()
    box.run("echo kept > file; sync").check()
    bench.control("it runs at first", box.refresh().state, "running")
    groups = bench.jail(box).groups
    bench.vmm(box).send(signal.SIGKILL)
    wait_until("the server notices", lambda: box.refresh().state != "running")
    said = box.info.state, bool(box.info.failure_message)
    bench.expect("it is reported as failed, with a reason", said, ("failed", True))
    bench.nothing("its cgroups are freed", [group for group in groups if Path(group).exists()])
    bench.expect("another sandbox runs on", bystander.run("echo fine").stdout, "fine\n")
    box.boot()
    bench.expect("it boots again with its disk", box.run("cat file").stdout, "kept\n")


@check("recovery.damaged_snapshot", "Damage is named, never run", fixes.RECOVERY, needs_lab=False)
def damaged_snapshot(bench: Bench) -> None:
    box = bench.server.create()
    box.run("echo unsynced > file").check()
    box.suspend()
    box.wake()
    bench.control("it wakes while it is whole", box.info.state, "running")
    box.suspend()
    folder = bench.server.paths.sandboxes / box.id / snapshot_format.SUSPENDED
    for name in (PAGES, DEVICES, snapshot_format.MANIFEST, DISK):
        _flip_a_bit(folder / name)
        error = error_of(box.wake, SpaceboxError)
        named = f"damaged: its file `{name}`" in str(error)
        if not bench.expect(f"a wake names the damage in `{name}`", named or error):
            return
        state = box.refresh().state, bench.server.jail(box.id)
        bench.expect("no VM is started", state, ("suspended", None))
        if name != DISK:  # There it lies in padding, so the filesystem is whole.
            _flip_a_bit(folder / name)
    box.boot()
    booted = box.info.boot_mode, box.files.read_text("file")
    bench.expect("its disk still boots", booted, ("cold", "unsynced\n"))


def _flip_a_bit(path: Path) -> None:
    path.chmod(0o600)
    with path.open("r+b", 0) as file:
        (byte,) = os.pread(file.fileno(), 1, _DAMAGED_BYTE)
        os.pwrite(file.fileno(), bytes([byte ^ 1]), _DAMAGED_BYTE)
