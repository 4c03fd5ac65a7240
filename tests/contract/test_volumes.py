"""Volumes, on any runtime: who may hold one, and what each holder sees."""

import signal

import pytest

from spacebox import ConflictError, ForbiddenError, NotFoundError
from tests.support.home import eventually


@pytest.fixture
def volume(server):
    return server.create_volume()


def mounted(server, volume, mode="rw"):
    return server.create(volumes={"/data": (volume, mode)})


def write(box, text):
    """It is not synced."""
    box.run(f"echo {text} > /data/file").check()


def read(box):
    return box.run("cat /data/file").check().stdout.strip()


def test_what_one_run_writes_is_there_for_the_next_across_a_kill(server):
    server.cli("volume", "create", "data", "--size", "1G")
    server.cli("run", "--volume", "data:/data", "--", "sh", "-c", "echo kept > /data/file")
    server.kill()
    server.start()
    assert server.cli("run", "--volume", "data:/data", "cat", "/data/file").stdout == b"kept\n"


def test_one_writer_or_any_readers_and_the_refused_are_told_who(server, volume):
    write(writer := mounted(server, volume), "first")
    writer.suspend()
    for mode in ("rw", "ro", "cow"):
        with pytest.raises(ConflictError, match=rf"data is held by {writer.id} \(suspended, rw\)"):
            mounted(server, volume, mode)
    with pytest.raises(ConflictError, match=writer.id):
        volume.delete()
    writer.delete()

    reader, one, other = (mounted(server, volume, mode) for mode in ("ro", "cow", "cow"))
    write(one, "private")
    assert [read(each) for each in (reader, one, other)] == ["first", "private", "first"]
    with pytest.raises(ForbiddenError, match="Read-only"):
        reader.files.write("/data/file", "no", user="root")
    assert volume.refresh().holders == {reader.id: "ro", one.id: "cow", other.id: "cow"}
    with pytest.raises(ConflictError, match=reader.id):
        mounted(server, volume)
    with pytest.raises(ConflictError, match=reader.id):
        volume.files.write("file", "no")


def test_a_stopped_sandbox_lets_go_and_takes_the_volume_again_as_it_then_is(server, volume):
    write(first := mounted(server, volume), "first")
    first.stop()
    second = mounted(server, volume)
    assert read(second) == "first"
    write(second, "second")
    with pytest.raises(ConflictError, match=second.id):
        first.boot()
    second.pause()
    second.delete()
    with pytest.raises(ConflictError, match=f"stopped sandboxes.*{first.id}"):
        volume.delete()
    first.boot()
    assert read(first) == "second"


def test_forks_and_snapshots_have_their_own_copies(server, volume):
    write(parent := mounted(server, volume), "before")
    snapshot, [child] = parent.checkpoint(), parent.fork()
    write(parent, "parent")
    assert (read(child), child.info.volumes["/data"].name) == ("before", None)
    write(child, "child")
    child.suspend()
    child.wake()
    parent.delete()
    assert (read(child), volume.files.read_text("file")) == ("child", "parent\n")
    child.delete()
    volume.delete()
    assert read(server.create(snapshot=snapshot)) == "before"


def test_a_reader_s_snapshot_never_meets_a_later_write(server, volume):
    volume.files.write("file", "old")
    snapshot = (reader := mounted(server, volume, "ro")).checkpoint()
    reader.delete()
    volume.files.write("file", "new")
    # Nothing had read the file, so it comes from the drive.
    assert read(server.create(snapshot=snapshot)) == "old"


def test_a_rollback_reverts_the_volume_unless_another_has_written_it(server, volume):
    write(box := mounted(server, volume), "kept")
    snapshot = box.checkpoint()
    write(box, "undone")
    box.stop()
    box.rollback(snapshot)
    assert read(box) == "kept"
    box.stop()
    other = mounted(server, volume)
    assert read(other) == "kept"
    write(other, "theirs")
    other.delete()
    with pytest.raises(ConflictError, match="data has been mounted writable by another"):
        box.rollback(snapshot)
    assert volume.files.read_text("file") == "theirs\n"


def test_what_was_synced_outlives_the_vm_and_mounts_read_only(server, volume):
    writer = mounted(server, volume)
    writer.run("echo synced > /data/file; sync").check()
    server.jail(writer.id).program.send(signal.SIGKILL)
    eventually(lambda: writer.refresh().state == "failed")
    assert read(mounted(server, volume, "ro")) == "synced"


def test_files_go_in_and_out_with_or_without_a_writer(server, volume):
    assert volume.files.list() == []
    volume.files.write("deep/file", "in")
    clone = volume.clone("copy", size_mib=128)
    volume.files.remove("deep", recursive=True)
    assert [each.id for each in server.sandboxes()] == [server.resident.id]
    box = mounted(server, clone)
    clone.files.rename("/deep/file", "/file")
    assert read(box) == "in"
    write(box, "out")
    assert clone.files.read_text("../../file") == "out\n"
    with pytest.raises(NotFoundError):
        volume.files.stat("deep")
    with pytest.raises(ConflictError, match=box.id):
        clone.clone("another")
