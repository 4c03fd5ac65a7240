"""The files that existing sandboxes and snapshots link to, on the in-memory runtime."""

import json

import pytest

from spacebox import Dataset, FailedPreconditionError, Template
from spacebox.host import files
from spacebox.node.sandbox.state_file import Record
from spacebox.node.storage.snapshot_format import Manifest
from tests.integration.node.integrity.helpers import damage_only_here, doctor, flip, one
from tests.support import oci
from tests.support.in_memory.runtime import BASE

WRITE = "echo {0} > file; echo {0} > /dev/shm/file"
READ = "cat file /dev/shm/file"


def written(home, **options):
    (box := home.create(**options)).run(WRITE.format("kept")).check()
    return box, home.paths.sandboxes / box.id


def refused(action, reason, name):
    with pytest.raises(FailedPreconditionError, match=f"`{name}` does not match") as caught:
        action()
    assert caught.value.details["reason"] == reason


def with_dataset(home, tmp_path):
    (note := tmp_path / "note").write_text("text")
    Dataset.upload("set", note, url=home.url, token=home.token)
    return written(home, datasets={"/data": "set"})


def test_a_link_is_repaired_from_any_file_with_the_same_checksum(home, tmp_path):
    box, directory = with_dataset(home.start(), tmp_path)
    snapshot = home.paths.snapshots / box.checkpoint("point").id
    box.suspend()
    for name in ("kernel", "tools", "template", "dataset0"):
        damage_only_here(directory / name)
        damage_only_here(snapshot / name)
    assert doctor(home).count("does not match") == 8
    box.wake()
    assert box.run(READ).stdout == "kept\nkept\n"
    assert home.create(snapshot=snapshot.name).run(READ).stdout == "kept\nkept\n"
    box.rollback("point")
    assert not doctor(home)


def test_nothing_starts_on_a_damaged_dataset_and_nothing_is_lost(home, tmp_path):
    box, directory = with_dataset(home.start(), tmp_path)
    point = box.checkpoint("point")
    box.run(WRITE.format("later")).check()
    flip(dataset := directory / "dataset0")
    for action in (box.suspend, box.checkpoint, box.fork, lambda: box.rollback("point")):
        refused(action, "image_damaged", "dataset0")
    assert box.run(READ).stdout == "later\nlater\n"
    refused(lambda: home.create(snapshot=point.id), "image_damaged", "dataset0")

    flip(dataset)
    box.suspend()
    flip(dataset)
    for action in (box.wake, box.boot):
        refused(action, "image_damaged", "dataset0")
    assert (box.refresh().state, home.jail(box.id)) == ("suspended", None)
    flip(dataset)
    box.wake()
    assert box.run(READ).stdout == "later\nlater\n"

    box.stop()
    flip(dataset)
    refused(box.boot, "image_damaged", "dataset0")
    assert f"touch {directory / 'boot-anyway'}" in doctor(home)
    (directory / "boot-anyway").touch()
    box.boot()
    assert box.files.read_text("file") == "later\n"
    box.stop()
    refused(box.boot, "image_damaged", "dataset0")


def test_a_disk_boots_on_the_current_system_files_if_its_own_are_damaged(home):
    box, directory = written(home.start())
    box.suspend()
    record = Record.read(directory)  # As if an older version had made them, of which none is left.
    home.kill()
    checksums = record.checksums | {"tools": "sha256:older"}
    record.model_copy(update={"checksums": checksums}).write(directory)
    home.start()
    refused(box.wake, "snapshot_damaged", "tools")
    box.boot()
    assert (box.info.boot_mode, box.files.read_text("file")) == ("cold", "kept\n")
    assert not doctor(home)


def test_damaged_base_memory_gets_into_no_snapshot_or_fork(home):
    box, directory = written(home.start())
    (child,) = box.fork()
    flip(directory / BASE)
    for action in (box.suspend, box.checkpoint, box.fork):
        refused(action, "image_damaged", BASE)
    assert f"{directory / BASE} does not match" in doctor(home)
    box.stop()
    box.boot()
    box.suspend()

    child.suspend()  # Its base is the merged one, which is sound so far.
    flip(home.paths.sandboxes / child.id / BASE)
    refused(child.wake, "snapshot_damaged", BASE)


def test_a_release_of_the_first_release_is_held_to_its_digest(home, tmp_path):
    archive = oci.docker_archive(tmp_path / "image.tar", oci.Image([oci.busybox_layer()]))
    Template.build("own", archive=archive, url=home.start().url, token=home.token)
    files.unlink(checksums := one(home.paths.templates, "*/checksums.json"))
    flip(image := checksums.with_name("template"), 200)
    refused(lambda: home.create(template="own"), "image_damaged", "template")
    flip(image, 200)
    home.create(template="own")
    assert checksums.exists()


def test_what_the_first_release_stored_gains_checksums_and_damage_is_still_found(home, tmp_path):
    box, directory = with_dataset(home.start(), tmp_path)
    snapshot = home.paths.snapshots / box.checkpoint("point").id
    other, its_directory = written(home)
    box.suspend()
    other.stop()
    home.kill()
    before = Record.read(directory).checksums, Manifest.read(snapshot)
    for each in home.paths.home.parent.rglob("checksums.json"):
        files.unlink(each)
    for each in home.paths.sandboxes.glob("*/sandbox.json"):
        each.write_text(json.dumps(json.loads(each.read_text()) | {"checksums": {}}))
    record = before[1].record.model_copy(update={"checksums": {}})
    before[1].model_copy(update={"record": record}).write(snapshot)
    assert not doctor(home)

    damage_only_here(its_directory / "template")
    assert f"{its_directory / 'template'} does not match" in doctor(home)
    as_it_was = (dataset := one(home.paths.templates, "dataset:*/template")).read_bytes()
    dataset.chmod(0o600)
    dataset.write_bytes(as_it_was[:100])
    assert f"{dataset} is cut short" in doctor(home)
    dataset.write_bytes(as_it_was)

    home.start()
    assert (Record.read(directory).checksums, Manifest.read(snapshot)) == before
    box.wake()
    other.boot()
    assert (box.run(READ).stdout, doctor(home)) == ("kept\nkept\n", "")
    home.create(datasets={"/data": "set"})
    flip(dataset, 200)
    refused(lambda: home.create(datasets={"/data": "set"}), "image_damaged", "template")
