"""What a suspended sandbox outlasts."""

import hashlib
import json
import os
import shutil
import signal
from pathlib import Path

import pytest

import spacebox
from spacebox import CapacityError, FailedPreconditionError, OperationFailedError
from spacebox.host import files
from tests.support.home import CACHE, SPACEBOX


def test_it_wakes_after_the_cache_is_deleted_and_the_agent_changed(make_home, tmp_path):
    cache, upgrade = tmp_path / "cache", tmp_path / "upgrade/spacebox"
    for artifacts in filter(Path.exists, (CACHE / name for name in ("images", "bases", "trials"))):
        shutil.copytree(
            artifacts,
            cache / artifacts.name,
            copy_function=lambda *ends: files.link_or_copy(*map(Path, ends)),
        )
    home = make_home(cache=cache, warm_pool_size=0).start()  # A pool would build a new base.
    box = home.create()
    process = box.start(["cat"], stdin=True)
    tools = (home.paths.sandboxes / box.id / "tools").stat().st_ino
    home.cli("down")
    shutil.rmtree(cache)
    shutil.copytree(spacebox.__path__[0], upgrade)
    with (upgrade / "guest/main.py").open("a") as agent:
        agent.write("# Another release.\n")
    home.env |= {"PYTHONPATH": str(upgrade.parent), "SPACEBOX_CACHE": str(CACHE)}
    home.start()
    assert [
        path.stat().st_ino == tools for path in home.paths.home.glob("images/system-*/tools")
    ] == [False]
    box.wake()
    process.write("still here")
    process.close_stdin()
    assert process.wait().stdout == "still here"


def test_after_a_reboot_the_suspended_wake_and_the_others_have_their_disks(make_home):
    home = make_home(max_sandboxes=2).start()
    suspended, running = home.create(), home.create()
    for box in (suspended, running):
        box.run("echo disk > file; sync; echo memory > /dev/shm/file").check()
    suspended.suspend()
    extra = home.create()
    with pytest.raises(CapacityError):
        suspended.wake()
    extra.delete()
    home.kill()
    for jail in (home.jail(running.id), home.gateway):
        jail.program.send(signal.SIGKILL)
        record = json.loads((jail.directory / "jail.json").read_text())
        record["monitor"]["boot"] = record["console"]["boot"] = "an earlier boot"
        (jail.directory / "jail.json").write_text(json.dumps(record))
    home.start()
    assert [box.refresh().state for box in (suspended, running)] == ["suspended", "stopped"]
    for box in (suspended, running):
        box.wake()
    assert [box.run("cat file /dev/shm/file").stdout for box in (suspended, running)] == [
        "disk\nmemory\n",
        "disk\n",
    ]


def test_memory_from_another_vmm_is_refused_by_name_and_the_disk_starts(server, fresh):
    fresh.files.write("file", "kept")
    fresh.suspend()
    manifest = server.paths.sandboxes / fresh.id / "suspended/manifest"
    content = json.loads(manifest.read_text().partition("\n")[2])
    content["record"]["compatibility"]["VMM version"] = "1.0"
    manifest.write_text(
        f"{hashlib.sha256(json.dumps(content).encode()).hexdigest()}\n{json.dumps(content)}"
    )
    with pytest.raises(FailedPreconditionError, match=r"its VMM version was 1\.0"):
        fresh.wake()
    fresh.boot()
    assert (fresh.info.boot_mode, fresh.files.read_text("file")) == ("cold", "kept")


@pytest.mark.skipif(
    os.geteuid() != 0, reason="mounts a small disk, so it needs root: sudo make test-storage"
)
def test_a_suspend_or_a_fork_on_a_full_disk_leaves_it_running(make_home):
    home = make_home(min_free_disk_mib=0)
    home.paths.sandboxes.mkdir(parents=True)
    home.paths.snapshots.mkdir()
    sizes = {home.paths.sandboxes: "1g", home.paths.snapshots: "1m"}
    mounts = " && ".join(f"mount -t tmpfs -o size={n} small {path}" for path, n in sizes.items())
    home.start(["unshare", "--mount", "sh", "-c", f'{mounts} && exec "$@"', "-", *SPACEBOX])
    box = home.create()
    process = box.start(["cat"], stdin=True)
    box.run("head -c 30M /dev/urandom > /dev/shm/memory; sync").check()
    disk = f"/proc/{home.process.pid}/root{home.paths.sandboxes}"
    with open(f"{disk}/balloon", "wb") as balloon:
        os.posix_fallocate(balloon.fileno(), 0, shutil.disk_usage(disk).free - 10 * 2**20)
    for attempt in (box.suspend, box.fork):
        with pytest.raises((OperationFailedError, CapacityError), match=r"No space left|no room"):
            attempt()
        assert [each.state for each in home.sandboxes()] == ["running"]
    os.unlink(f"{disk}/balloon")
    box.suspend()
    box.wake()
    process.write("still here")
    process.close_stdin()
    assert process.wait().stdout == "still here"
    box.delete()


def test_two_servers_on_one_home_refuse_each_other(server):
    second = server.cli("serve", "--listen", "127.0.0.1:0", check=False)
    assert (second.returncode, b"already runs" in second.stderr) == (1, True)
