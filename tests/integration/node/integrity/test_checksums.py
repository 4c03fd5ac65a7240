import asyncio
import errno
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client import REGISTRY

from spacebox.host import files
from spacebox.host.artifact_cache import ArtifactCache
from spacebox.host.checksums import checksum_cache, folders, hashing, verify
from spacebox.images.cache import Cache
from tests.integration.node.integrity.helpers import flip, rot, truncate

SIZE = 2**20


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(checksum_cache, "directory", lambda: tmp_path / "cache/verified")
    return tmp_path / "cache"


@pytest.fixture
def image(tmp_path):
    (path := tmp_path / "image").write_bytes(os.urandom(SIZE))
    return path


def bytes_read():
    return REGISTRY.get_sample_value("spacebox_checksum_read_bytes_total")


def fill(folder):
    (folder / "image").write_bytes(b"whole" * 100)


def test_links_that_come_and_go_in_many_threads_and_processes_cost_no_reading(
    image, tmp_path, cache
):
    before = bytes_read()
    expected = f"sha256:{hashlib.sha256(image.read_bytes()).hexdigest()}"
    script = f"""
from pathlib import Path
from spacebox.host import files
for _ in range(200):
    files.link_or_copy(Path({str(image)!r}), link := Path({str(tmp_path / "other")!r}))
    files.unlink(link)
"""

    def create_and_delete(number):
        (place := tmp_path / str(number)).mkdir()
        files.link_or_copy(image, place / "link")
        assert hashing.checksum(place / "link") == expected
        files.remove_tree(place)

    env = os.environ | {"SPACEBOX_CACHE": str(cache)}
    assert hashing.checksum(image) == expected
    with (
        subprocess.Popen([sys.executable, "-c", script], env=env) as other,
        ThreadPoolExecutor(8) as pool,
    ):
        list(pool.map(create_and_delete, range(200)))
    assert (other.returncode, hashing.checksum(image)) == (0, expected)
    assert bytes_read() - before == SIZE
    files.unlink(image)
    assert not list(checksum_cache.directory().iterdir())


def replace_with_the_same_times(path):
    before = path.stat()
    (other := path.with_name("other")).write_bytes(os.urandom(SIZE))
    os.utime(other, ns=(before.st_atime_ns, before.st_mtime_ns))
    other.replace(path)


@pytest.mark.parametrize(
    "damage",
    [flip, truncate, lambda path: flip(path, keep_times=True), replace_with_the_same_times],
    ids=["written", "cut short", "only ctime shows it", "replaced"],
)
def test_a_change_is_noticed_even_if_links_come_and_go_after_it(image, tmp_path, damage):
    expected = {"image": hashing.checksum(image)}
    damage(image)
    files.link_or_copy(image, tmp_path / "link")
    files.unlink(tmp_path / "link")
    assert verify.faults(tmp_path, expected) == {"image": verify.MISMATCH}


def test_what_a_rereading_finds_is_known_to_everyone_from_then_on(image, tmp_path, cache):
    expected = {"image": hashing.checksum(image)}
    rot(image, cache)
    assert not verify.faults(tmp_path, expected)
    assert verify.faults(tmp_path, expected, reread=True)
    before = bytes_read()
    assert verify.faults(tmp_path, expected)
    assert bytes_read() == before


def test_a_write_during_the_reading_is_not_vouched_for(image):
    def read():
        flip(image, keep_times=True)
        return "stale"

    with image.open("rb") as file:
        checksum_cache.get_or_compute(file.fileno(), read, reread=False)
    assert checksum_cache.lookup(image.stat()) is None


def test_holes_are_not_read(tmp_path):
    files.create_sparse(memory := tmp_path / "memory", 2**36)
    with memory.open("r+b") as file:
        os.pwrite(file.fileno(), b"data", 2**35)
    before = bytes_read()
    folders.record(tmp_path)
    assert 0 < bytes_read() - before <= SIZE


def test_many_who_wait_share_one_reading_and_the_loop_runs_on(image, tmp_path, monkeypatch):
    expected = {"image": f"sha256:{hashlib.sha256(image.read_bytes()).hexdigest()}"}
    go_on, whole, before = threading.Event(), hashing._whole, bytes_read()
    monkeypatch.setattr(hashing, "_whole", lambda fd: go_on.wait(30) and whole(fd))

    async def scene():
        waiters = [asyncio.create_task(verify.find_faults(tmp_path, expected)) for _ in range(50)]
        await asyncio.to_thread(int)
        assert not any(waiter.done() for waiter in waiters)
        waiters.pop(0).cancel()
        go_on.set()
        return await asyncio.gather(*waiters)

    assert asyncio.run(scene()) == [{}] * 49
    assert bytes_read() - before == SIZE


def test_notes_that_are_damaged_or_cannot_be_written_only_cost_a_reading(image, cache):
    expected = hashing.checksum(image)
    (note,) = checksum_cache.directory().iterdir()
    flip(note, 100)
    assert hashing.checksum(image) == expected
    files.remove_tree(cache)
    cache.touch()
    assert hashing.checksum(image) == expected


def test_only_the_files_own_errors_count_as_damage(image, tmp_path, monkeypatch):
    def fail(_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(hashing, "_whole", fail)
    number = errno.EIO
    assert "can't be read" in verify.faults(tmp_path, {"image": "sha256:0"})["image"]
    number = errno.ENOMEM
    with pytest.raises(OSError, match="memory"):
        verify.faults(tmp_path, {"image": "sha256:0"})


@pytest.mark.parametrize(
    ("name", "damage"),
    [("image", flip), ("image", os.unlink), (folders.FILE, truncate)],
    ids=["changed", "missing", "the checksums"],
)
def test_a_shelf_builds_a_damaged_folder_again_and_keeps_it_if_that_fails(tmp_path, name, damage):
    artifacts = ArtifactCache(tmp_path / "home", ArtifactCache(tmp_path / "cache"))
    folder = artifacts.get("key", fill)
    for root in ("home", "cache") if damage is os.unlink else ("home",):
        damage(tmp_path / root / "key" / name)
    with pytest.raises(ZeroDivisionError):
        artifacts.get("key", lambda _: 1 / 0)
    assert name in folders.faults(folder)
    assert (artifacts.get("key", fill) / "image").read_bytes() == b"whole" * 100
    assert not folders.faults(folder, reread=True)
    assert not list(tmp_path.glob("*/*partial*"))


def test_a_damaged_copy_is_replaced_from_a_sound_source_with_no_build(tmp_path):
    artifacts = ArtifactCache(tmp_path / "home", ArtifactCache(tmp_path / "cache"))
    (image := artifacts.get("key", fill) / "image").unlink()
    image.write_bytes(b"damaged")
    assert (artifacts.get("key", pytest.fail) / "image").read_bytes() == b"whole" * 100


@pytest.mark.parametrize("damaged", [False, True])
def test_an_image_of_the_first_release_is_held_to_its_build_id(tmp_path, damaged):
    (folder := tmp_path / "images/kernel-0").mkdir(parents=True)
    digest = hashlib.sha256()
    for name in ("initrd", "kernel"):
        (folder / name).write_bytes(content := os.urandom(1000))
        digest.update(hashlib.sha256(content).digest())
    (folder / "build-id").write_text(digest.hexdigest())
    if damaged:
        flip(folder / "kernel")
    assert bool(folders.faults(folder)) == damaged
    assert (folder / folders.FILE).exists() != damaged


def test_the_build_cache_drops_a_damaged_file_or_note_and_rereads_no_sound_one(image, tmp_path):
    cache, before = Cache(tmp_path / "build-cache", 10), bytes_read()
    note = cache.remember("step", digest := cache.add(image), user="root")

    def recall():
        return asyncio.run(cache.recall("step", Path(tempfile.mkdtemp(dir=tmp_path))))

    assert [recall(), recall()] == [note, note]
    assert bytes_read() - before == SIZE
    text = (stored := cache.directory / "step.json").read_text()
    stored.write_text(text.replace("root", "boot"))
    assert recall() is None
    stored.write_text(json.dumps(note))  # As the first release wrote it.
    assert recall() == note
    flip(cache.directory / digest)
    assert (recall(), asyncio.run(cache.has(digest))) == (None, False)
    assert not (cache.directory / digest).exists()
