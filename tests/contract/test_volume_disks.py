"""Volumes and disks as a Linux guest sees them: owners, enforcement and growth."""

import pytest

from spacebox import CommandError, Dataset, InvalidRequestError
from spacebox.host.disk import space
from spacebox.model.sandbox.spec import MIB


def size_mib(box, path):
    return int(box.run(["df", "-m", "--output=size", path]).check().stdout.split()[1])


def test_the_user_owns_a_new_volume_and_root_can_t_write_a_read_only_one(server, tmp_path):
    work, cache = server.create_volume("work"), server.create_volume("cache")
    (tmp_path / "tree/deep").mkdir(parents=True)
    (tmp_path / "tree/deep/file").write_text("cached")
    server.cli("cp", f"{tmp_path}/tree/.", "volume://cache")
    access = {"url": server.url, "token": server.token}
    Dataset.upload("set", tmp_path / "tree", **access)
    box = server.create(
        volumes={"/home/user/src/app": work, "/cache": (cache, "ro")},
        datasets={"/home/user/data/set": "set"},
    )
    Dataset.delete("set", **access)
    box.run("git init -q src/app && touch src/own data/own && cat data/set/deep/file").check()
    assert box.run("stat -c %U /cache/deep/file").stdout == "user\n"
    write = "d=$(findmnt -no SOURCE /cache); blockdev --setrw $d; echo x > $d && sync $d"
    assert box.run(write, user="root").exit_code != 0

    box.run("ln -s /etc src/app/out; sudo sh -c 'umask 77; echo root > src/app/secret'").check()
    for escape in (
        lambda: work.files.read_text("out/passwd"),
        lambda: work.files.write("out/x", ""),
    ):
        with pytest.raises(InvalidRequestError, match="leads out of the volume"):
            escape()
    box.delete()
    server.cli("cp", "volume://work/secret", str(tmp_path))
    assert (tmp_path / "secret").read_text() == "root\n"
    assert cache.files.read_text("deep/file") == "cached"


def test_a_full_disk_and_a_full_volume_grow_and_the_sandbox_carries_on(server):
    volume = server.create_volume(size_mib=16)
    box = server.create(disk_mib=16, volumes={"/data": volume})
    waiting = box.start(["cat"], stdin=True)
    fill = "head -c 20M /dev/zero > {0}/file && sync {0}/file"
    with pytest.raises(CommandError, match="spacebox resize SANDBOX --disk"):
        box.run(fill.format("/tmp")).check()
    with pytest.raises(InvalidRequestError, match="spacebox volume resize"):
        box.files.write("/data/file", bytes(20 * MIB))

    assert server.cli("resize", box.id, "--disk", "8G").stdout == b"disk: 8192 MiB, now\n"
    volume.resize(40 * 1024)
    assert (size_mib(box, "/") // 1000, size_mib(box, "/data") // 1000) == (8, 40)
    box.run(f"{fill.format('/tmp')} && {fill.format('/data')}").check()
    far = "bs=4k seek=500000 count=1 conv=notrunc,fsync"
    # Past the size of its memory too, which is the least that its jail lets it write.
    box.run("fallocate -l 2G /tmp/gap && dd if=/dev/zero of=/tmp/gap " + far).check()
    for drive in ("disk", "volume0"):
        assert space.allocated(server.paths.sandboxes / box.id / drive) < 64 * MIB
    waiting.write("alive")
    waiting.close_stdin()
    assert waiting.wait().stdout == "alive"

    box.suspend()
    assert box.resize(disk_mib=10240) == {"disk_mib": "next_wake"}
    volume.resize(45 * 1024)
    box.wake()
    assert (size_mib(box, "/") // 1000, size_mib(box, "/data") // 1000) == (10, 45)
    assert size_mib(server.create(snapshot=box.checkpoint(), disk_mib=12288), "/") // 1000 == 12


def test_memory_and_vcpus_change_at_the_next_boot(server):
    box = server.create(vcpu=2, memory_mib=256)
    with server.http() as api:

        def quota():
            return api.get(f"/v1/sandboxes/{box.id}/stats").json()["cpu_max"]

        before, effects = quota(), box.resize(vcpu=1, memory_mib=640)
        is_limited = not before.startswith("max")
        assert effects == {"vcpu": "now" if is_limited else "next_boot", "memory_mib": "next_boot"}
        assert quota() == ("150000 100000" if is_limited else before)
    assert (box.info.memory_mib, box.info.next_boot_resources["memory_mib"]) == (256, 640)
    box.stop()
    box.boot()
    assert (box.info.memory_mib, box.info.next_boot_resources) == (640, None)
    cpus, memory = box.run("nproc; free -m | awk '/Mem/ {print $2}'").stdout.split()
    assert (cpus, int(memory) // 100) == ("1", 5)
