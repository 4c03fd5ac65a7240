"""Checks that sandboxes survive failures. Only the private server's processes are killed, by id."""

import os
import signal
from pathlib import Path

from spacebox.model.errors import SpaceboxError
from spacebox.node.storage import snapshot_format
from spacebox.node.storage.drives import DISK
from spacebox.verify.checks import fixes
from spacebox.verify.checks.canary import BEARER, new_canary
from spacebox.verify.context import CheckContext, check, error_of, wait_until
from spacebox.verify.lab.world import ALLOWED, FORBIDDEN

_LINES = 20_000
_DAMAGED_BYTE = 100


@check("recovery.suspend", "A sandbox wakes as it was suspended", fixes.RECOVERY, needs_lab=False)
def suspend(ctx: CheckContext) -> None:
    box = ctx.server.create()
    process = box.start("read -r first; echo; read -r second; echo $first $second", stdin=True)
    process.write("before\n")
    next(iter(process))
    box.run("echo disk > unsynced; echo memory > /dev/shm/file").check()
    vmm = ctx.vmm(box)
    box.suspend()
    ctx.control("its VMM has ended", (box.info.state, vmm.exists()), ("suspended", False))
    box.wake()
    kept = box.run("cat unsynced /dev/shm/file").stdout
    if ctx.expect("its unsynced file and its memory are kept", kept, "disk\nmemory\n"):
        process.write("after\n")
        ctx.expect("its process carries on", process.wait().stdout, "before after\n")


@check("recovery.server", "Commands outlive a killed server", fixes.RECOVERY, needs_lab=False)
def server(ctx: CheckContext) -> None:
    box = ctx.server.create()
    vmm, killed = ctx.vmm(box), ctx.server.process
    command = box.start(f"seq {_LINES}; read _; seq {_LINES + 1} {2 * _LINES}; exit 6", stdin=True)
    outputs = iter(command)
    text = next(outputs).text
    ctx.server.kill()
    ctx.control("the server was killed", killed.returncode, -signal.SIGKILL)
    ctx.server.start()
    if ctx.expect("the next one finds it running", box.refresh().state, "running"):
        ctx.expect("it is the same VMM", ctx.vmm(box) == vmm)
        command.write("\n")
        text += "".join(output.text for output in outputs)
        whole = "".join(f"{n}\n" for n in range(1, 2 * _LINES + 1))
        ctx.expect("no output is lost or repeated", text == whole)
        ctx.expect("the exit code arrives", command.wait().exit_code, 6)


@check("recovery.gateway", "A killed gateway comes back with the same rules", fixes.RECOVERY)
def gateway(ctx: CheckContext) -> None:
    lab, guest, canary = ctx.lab, ctx.guest, new_canary()
    guest.allow(ALLOWED, secrets={f"TOKEN@{ALLOWED}": canary})
    (synthetic_ip,) = guest.resolve(ALLOWED)
    (killed := ctx.gateway()).send(signal.SIGKILL)
    wait_until("the gateway has ended", lambda: not killed.exists())
    wait_until(
        "another listens", lambda: not error_of(lambda: guest.connect(synthetic_ip, 80), OSError)
    )
    ctx.control("it is a new process", ctx.gateway() != killed)
    reply = guest.connect(synthetic_ip, 443, sni=ALLOWED).request("/", ALLOWED, **BEARER)
    ctx.expect("an address that the guest looked up before still works", reply.status, 200)
    ctx.expect("the secret is still brokered", bool(lab.a.saw(canary)))
    ctx.refused("a forbidden host", guest.get(f"http://{FORBIDDEN}"), "not_allowed")
    ctx.nothing("the forbidden server saw no connection", lab.f.connections)


@check("recovery.vmm", "A killed VMM ends its own sandbox alone", fixes.RECOVERY, needs_lab=False)
def vmm(ctx: CheckContext) -> None:
    bystander, box = ctx.shared.box, ctx.server.create()
    box.run("echo kept > file; sync").check()
    ctx.control("it runs at first", box.refresh().state, "running")
    groups = ctx.jail(box).groups
    ctx.vmm(box).send(signal.SIGKILL)
    wait_until("the server notices", lambda: box.refresh().state != "running")
    reported = box.info.state, bool(box.info.failure_message)
    ctx.expect("it is reported as failed, with a reason", reported, ("failed", True))
    ctx.nothing("its cgroups are freed", [group for group in groups if Path(group).exists()])
    ctx.expect("another sandbox runs on", bystander.run("echo fine").stdout, "fine\n")
    box.boot()
    ctx.expect("it boots again with its disk", box.run("cat file").stdout, "kept\n")


@check("recovery.damaged_snapshot", "Damage is named, never run", fixes.RECOVERY, needs_lab=False)
def damaged_snapshot(ctx: CheckContext) -> None:
    box = ctx.server.create()
    box.run("echo unsynced > file").check()
    box.suspend()
    box.wake()
    ctx.control("it wakes while it is whole", box.info.state, "running")
    box.suspend()
    folder = ctx.server.paths.sandboxes / box.id / snapshot_format.SUSPENDED
    for name in (*snapshot_format.Manifest.read(folder).own_files, snapshot_format.MANIFEST, DISK):
        _flip_a_bit(folder / name)
        error = error_of(box.wake, SpaceboxError)
        named = f"damaged: its file `{name}`" in str(error)
        if not ctx.expect(f"a wake names the damage in `{name}`", named or error):
            return
        state = box.refresh().state, ctx.server.jail(box.id)
        ctx.expect("no VM is started", state, ("suspended", None))
        if name != DISK:  # The disk's flipped bit is in padding, so it can stay.
            _flip_a_bit(folder / name)
    box.boot()
    booted = box.info.boot_mode, box.files.read_text("file")
    ctx.expect("its disk still boots", booted, ("cold", "unsynced\n"))


def _flip_a_bit(path: Path) -> None:
    path.chmod(0o600)
    with path.open("r+b", 0) as file:
        (byte,) = os.pread(file.fileno(), 1, _DAMAGED_BYTE)
        os.pwrite(file.fileno(), bytes([byte ^ 1]), _DAMAGED_BYTE)
