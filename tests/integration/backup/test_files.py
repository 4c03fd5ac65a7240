"""The backup's file, and the homes that are refused. These need no VM."""

import hashlib
import json
import os
import re
import shutil
import signal
import sqlite3
import struct
import tracemalloc
from contextlib import closing
from pathlib import Path

import pytest

from spacebox.backup import archive
from spacebox.backup import restore as restoring
from spacebox.config.settings import Settings
from spacebox.host import files
from spacebox.host.checksums import folders
from spacebox.model.errors import HostError
from spacebox.model.sandbox.spec import MIB
from spacebox.store.connect import open_database
from tests.integration.backup.helpers import allocated, back_up, flip, names_in, restore
from tests.support.home import Home, eventually

RELEASE = "templates/sha256:1"
TRAILER = 8 + 32 + len(b"\nthe end of a spacebox backup\n")


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    with open_database(path := tmp_path_factory.mktemp("empty") / "spacebox.db"):
        return path


@pytest.fixture
def home(tmp_path, empty_database):
    """With characters that mean something in SQLite's URIs."""
    (home := tmp_path / "old ?#%41 home").mkdir()
    shutil.copy(empty_database, home)
    (home / RELEASE).mkdir(parents=True)
    (home / RELEASE / "template").write_bytes(os.urandom(10_000))
    folders.record(home / RELEASE)
    (home / "secret-key").write_text("k" * 64)
    return home


@pytest.fixture
def file(home, tmp_path):
    back_up(home, file := tmp_path / "backup")
    return file


@pytest.fixture
def new(tmp_path):
    return tmp_path / "new"


def assert_refused(file, new, message):
    with pytest.raises(HostError, match=message):
        restore(file, new)
    assert set(names_in(new)) <= {"server.lock"}


def rewrite_index(file, change):
    data = file.read_bytes()
    start = len(data) - TRAILER - struct.unpack_from(">Q", data, len(data) - TRAILER)[0]
    change(index := json.loads(data[start:-TRAILER]))
    text = json.dumps(index).encode()
    trailer = struct.pack(">Q", len(text)) + hashlib.sha256(text).digest() + data[40 - TRAILER :]
    file.write_bytes(data[:start] + text + trailer)


def test_links_holes_modes_and_unknown_names_are_kept(home, tmp_path, new):
    (nested := home / "templates/set-1/parts/a").mkdir(parents=True)
    (home / "templates/set-1" / folders.FILE).write_text("{}")
    content = os.urandom(MIB) + bytes(4 * MIB) + os.urandom(MIB + 5)
    with (nested / "image").open("wb") as image:
        image.seek(2**32 + 1)
        image.write(content)
        image.truncate(2**36)
    (nested / "image").chmod(0o444)
    os.link(nested / "image", home / RELEASE / "linked")
    for name in ("empty", "also-empty"):
        (nested / name).touch()
    back_up(home, file := tmp_path / "backup")
    assert 2 * MIB < file.stat().st_size < 3 * MIB
    assert file.stat().st_mode & 0o777 == 0o600
    restore(file, new)
    assert names_in(new) == sorted([*names_in(home), "server.lock", "sandboxes", "snapshots"])
    status = (image := new / "templates/set-1/parts/a/image").stat()
    assert (status.st_size, status.st_mode & 0o777) == (2**36, 0o444)
    assert image.samefile(new / RELEASE / "linked")
    assert not image.with_name("empty").samefile(image.with_name("also-empty"))
    with image.open("rb") as stream:
        assert os.pread(stream.fileno(), len(content) + 2, 2**32) == b"\0" + content + b"\0"
    assert allocated(new) < 3 * MIB
    for private in (new, new / "secret-key", new / "spacebox.db"):
        assert private.stat().st_mode & 0o077 == 0


def test_memory_does_not_grow_with_a_file(home, tmp_path, new):
    (home / RELEASE / "large").write_bytes(os.urandom(MIB) * 48)
    tracemalloc.start()
    try:
        back_up(home, tmp_path / "backup")
        restore(tmp_path / "backup", new)
        assert tracemalloc.get_traced_memory()[1] < 12 * MIB
    finally:
        tracemalloc.stop()
    assert (new / RELEASE / "large").stat().st_size == 48 * MIB


def test_a_changed_or_missing_byte_is_refused_with_nothing_restored(file, new):
    whole = file.read_bytes()
    size = len(whole)
    # The first run's offset, length and bytes, the database, the index, and the trailer's parts.
    for offset in (18, 25, 26, 28, 500, size // 2, size - 200, size - TRAILER, size - 40, size - 1):
        flip(file, offset)
        assert_refused(file, new, "is damaged")
        flip(file, offset)
    for length in (size - 1, size // 2, 18):
        file.write_bytes(whole[:length])
        assert_refused(file, new, "cut short")
    file.write_bytes(whole[:100] + whole[101:])
    assert_refused(file, new, "does not match its checksum")
    file.write_bytes(b"")
    assert_refused(file, new, "is not a spacebox backup")
    file.write_bytes(whole)
    restore(file, new)


def test_a_newer_format_or_schema_is_refused(home, file, new):
    rewrite_index(file, lambda index: index.update(schema_revision="9999"))
    assert_refused(file, new, r"backup was written by a newer spacebox \(schema 9999\)")
    file.write_bytes(file.read_bytes().replace(b"backup 2\n", b"backup 3\n", 1))
    assert_refused(file, new, r"newer spacebox \(format 3\)")


@pytest.mark.parametrize(
    "name",
    ["../outside", "templates/../../outside", "{}/outside", "node-id", "sandboxes/a/jail.json"],
)
def test_a_name_with_no_place_in_a_home_is_refused(file, new, tmp_path, name):
    def add(index):
        index["files"][name.format(tmp_path)] = index["files"]["secret-key"]

    rewrite_index(file, add)
    assert_refused(file, new, "has no place in a home")
    assert not (tmp_path / "outside").exists()


def test_a_home_in_use_is_left_as_it_is(home, file, new, tmp_path):
    def refused(where, message):
        before = {*names_in(where), "server.lock"}
        with pytest.raises(HostError, match=message):
            restore(file, where)
        assert set(names_in(where)) == before

    refused(home, r"it has a spacebox\.db\.")
    (new / "sandboxes/one").mkdir(parents=True)
    refused(new, "sandboxes is not empty")
    (new / "sandboxes/one").rmdir()
    with files.locked(new / "server.lock"):
        refused(new, "a server or another restore")
    (new / "spacebox.db-wal").touch()
    refused(new, r"it has a spacebox\.db-wal")
    (new / "spacebox.db-wal").unlink()
    (tmp_path / "elsewhere").mkdir()
    (new / "images").symlink_to(tmp_path / "elsewhere")
    refused(new, "images is a link")


def test_a_home_that_was_set_up_keeps_its_images_and_settings(home, tmp_path, new):
    for where, names in ((home, ["both", "old"]), (new, ["both"])):
        for name in names:
            (where / "images" / name).mkdir(parents=True)
            (where / "images" / name / "kernel").write_text(where.name)
            folders.record(where / "images" / name)
        (outside := tmp_path / f"{where.name}.toml").write_text(f"# {where.name}")
        (where / "spacebox.toml").symlink_to(outside)
    back_up(home, tmp_path / "backup")
    [warning] = restore(tmp_path / "backup", new)
    assert "spacebox.toml was there already" in warning
    assert (tmp_path / "new.toml").read_text() == "# new"
    assert (new / "spacebox.toml.restored").read_text() == f"# {home.name}"
    assert [(new / "images" / name / "kernel").read_text() for name in ("both", "old")] == [
        "new",
        home.name,
    ]


@pytest.mark.parametrize("killed", [False, True])
def test_a_restore_that_is_cut_off_can_be_repeated(file, new, monkeypatch, killed):
    rename = Path.rename

    def all_but_the_last(path, target):
        if target == new / "spacebox.db":
            assert (new / RELEASE).exists()
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", all_but_the_last)
        if killed:
            patch.setattr(restoring, "_clear_away", lambda *_: None)
        with pytest.raises(KeyboardInterrupt):
            restore(file, new)
    assert (new / RELEASE).exists() == killed
    assert restore(file, new) == []
    assert (new / RELEASE / "template").exists()
    assert not (new / ".restoring").exists()


def test_a_backup_that_fails_leaves_the_last_one(home, file):
    before, beside = file.read_bytes(), set(file.parent.iterdir())
    with pytest.raises(HostError, match="below min_free_disk_mib"):
        back_up(home, file, Settings(min_free_disk_mib=2**40))
    (home / RELEASE / "link").symlink_to("template")
    with pytest.raises(HostError, match="link is neither a file nor a directory"):
        back_up(home, file)
    assert (file.read_bytes(), set(file.parent.iterdir())) == (before, beside)
    (home / RELEASE / "link").unlink()
    back_up(home, file)
    assert file.read_bytes() != before


def test_a_folder_that_changes_is_copied_again_and_one_that_goes_is_left_out(
    home, tmp_path, new, monkeypatch
):
    (going := home / "templates/going").mkdir()
    (going / "a").write_bytes(os.urandom(MIB))
    os.link(home / RELEASE / "template", going / "b")
    folders.record(going)
    (home / RELEASE / "z").write_text("old")
    store = archive.Writer.store

    def meddle(writer, path):
        content = store(writer, path)
        if path.name == "b":
            shutil.rmtree(going)
        elif path.name == "z" and path.read_text() == "old":
            path.write_text("newer")
        return content

    monkeypatch.setattr(archive.Writer, "store", meddle)
    back_up(home, tmp_path / "backup")
    assert (tmp_path / "backup").stat().st_size < MIB
    restore(tmp_path / "backup", new)
    assert names_in(new / "templates") == names_in(home / "templates")
    assert (new / RELEASE / "z").read_text() == "newer"
    assert (new / RELEASE / "template").read_bytes() == (home / RELEASE / "template").read_bytes()


def test_bad_targets_and_sources_are_named(home, tmp_path, new):
    (tmp_path / "notes").write_text("mine")
    os.mkfifo(tmp_path / "pipe")
    for target, message in {
        tmp_path: "is a directory",
        tmp_path / "no/backup": "there is no directory",
        home / "backup": "is in the home",
        tmp_path / "notes": "exists and is not a backup",
        tmp_path / "pipe": "exists and is not a backup",
    }.items():
        with pytest.raises(HostError, match=message):
            back_up(home, target)
    assert_refused(tmp_path / "pipe", new, "not a regular file")
    with pytest.raises(HostError, match="nothing to back up"):
        back_up(new, tmp_path / "backup")
    with closing(sqlite3.connect(home / "spacebox.db")) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(HostError, match="newer spacebox"):
        back_up(home, tmp_path / "backup")
    (home / "spacebox.db").write_bytes(os.urandom(8192))
    with pytest.raises(HostError, match="file is not a database"):
        back_up(home, tmp_path / "backup")


def test_postgresql_and_clusters_are_told_what_to_use(home, file, new):
    on_postgres = Settings(database_url="postgresql://db.example.com/spacebox")
    with pytest.raises(HostError, match=r"database_url is set.*pg_dump"):
        back_up(home, file, on_postgres)
    with pytest.raises(HostError, match=r"database_url is set.*pg_dump"):
        restore(file, new, on_postgres)
    (home / "node-id").touch()
    with pytest.raises(HostError, match=r"part of a cluster.*pg_dump.*storage_url"):
        back_up(home, file)


@pytest.mark.slow
def test_a_key_that_is_kept_elsewhere_stays_out_and_is_asked_for(home, tmp_path, new):
    (key := tmp_path / "key").write_text(secret := os.urandom(32).hex())
    (home / "spacebox.toml").write_text(f'secret_key_file = "{key}"')
    said = Home(home, max_sandboxes=3).cli("backup", tmp_path / "backup").stderr.decode()
    assert f"the key in {key} (secret_key_file) is not in the backup" in said
    assert re.search("variables are not in the backup: .*SPACEBOX_MAX_SANDBOXES", said)
    assert secret.encode() not in (tmp_path / "backup").read_bytes()
    key.unlink()
    said = Home(new).cli("restore", tmp_path / "backup").stderr.decode()
    assert f"the server needs its key in {key}" in said


@pytest.mark.slow
def test_check_reads_all_and_writes_nothing(file, new):
    assert b"is undamaged" in Home(new).cli("restore", "--check", file).stderr
    flip(file, 5000)
    result = Home(new).cli("restore", "--check", file, check=False)
    assert (result.returncode, f"copy of {RELEASE}/template" in result.stderr.decode()) == (1, True)
    assert not new.exists()


@pytest.mark.slow
def test_a_backup_that_is_terminated_leaves_nothing(home, tmp_path):
    os.mkfifo(home / "api-key")  # It waits there, with its file half written.
    (target := tmp_path / "target").mkdir()
    process = Home(home).spawn("backup", target / "backup")
    try:
        eventually(lambda: list(target.glob(".*/spacebox.db")))
    finally:
        process.terminate()
    assert (process.wait(), names_in(target)) == (128 + signal.SIGTERM, [])
