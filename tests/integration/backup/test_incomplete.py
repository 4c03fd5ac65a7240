"""A backup that lacks anything fails and replaces nothing, unless it is asked to."""

import os
import shutil
from contextlib import contextmanager

import pytest

from spacebox import Credential, Dataset
from spacebox.backup import keys
from spacebox.model.errors import HostError
from spacebox.node.storage import snapshot_format
from spacebox.store import inspection
from tests.integration.backup.helpers import SETTINGS, back_up, flip, paths_of, restore, states

EARLIER = b"spacebox backup 2\nthe last whole one"


@contextmanager
def moved_away(path, to):
    path.rename(to)
    try:
        yield
    finally:
        to.rename(path)


def test_all_that_is_missing_or_damaged_is_named(server, file, twin, tmp_path):
    where = {"url": server.url, "token": server.token}
    box = server.create(name="lost")
    box.suspend()
    sound, damaged, gone = (box.checkpoint().id for _ in range(3))
    (tmp_path / "data").mkdir()
    Dataset.upload("vanished", tmp_path / "data", **where)
    [(key,)] = server.query("SELECT key FROM datasets WHERE name = 'vanished'")
    Dataset.upload("spoilt", tmp_path / "data", **where)
    [(spoilt,)] = server.query("SELECT key FROM datasets WHERE name = 'spoilt'")
    flip(max((server.paths.templates / spoilt).iterdir(), key=os.path.getsize), 100)
    flip(server.paths.snapshots / damaged / "disk", 2048)
    shutil.rmtree(server.paths.snapshots / gone)
    file.write_bytes(EARLIER)

    with (
        moved_away(server.paths.templates / key, tmp_path / "dataset"),
        moved_away(server.paths.sandboxes / box.id / "sandbox.json", tmp_path / "record"),
    ):
        refused = server.cli("backup", file, check=False)
        assert (refused.returncode, file.read_bytes()) == (1, EARLIER)
        allowed = server.cli("backup", "--allow-incomplete", file)
    for name in ("vanished", "spoilt"):
        Dataset.delete(name, **where)

    checked = twin.cli("restore", "--check", file)
    for result in (refused, allowed, checked):
        said = " ".join(result.stderr.decode().split())
        assert f"{box.id} (lost) had no record. The backup has only its snapshot {sound}" in said
        assert f"snapshots/{damaged}: its file `disk`" in said
        assert f"{gone} had no files" in said
        assert f"dataset vanished (templates/{key}) had no files" in said
        assert f"templates/{spoilt} (dataset spoilt): its file" in said
        assert ("--allow-incomplete" if result is refused else "INCOMPLETE") in said
    restore(file, twin.paths.home)
    assert states(twin) == {box.id: "suspended", server.resident.id: "suspended"}


@pytest.mark.in_memory
def test_a_sandbox_whose_folder_is_gone_fails_it_and_doctor(make_home, file, tmp_path):
    home = make_home().start()
    (box := home.create()).stop()
    home.kill()
    (home.paths.sandboxes / box.id).rename(tmp_path / "unmounted")
    home.start()
    assert box.refresh().state == "failed"
    file.write_bytes(EARLIER)
    with pytest.raises(HostError, match=f"{box.id}.*NOT in the backup"):
        back_up(home.paths.home, file)
    assert file.read_bytes() == EARLIER
    assert f"{box.id} is missing".encode() in home.cli("doctor", check=False).stdout


@pytest.mark.in_memory
def test_damaged_memory_and_images_fail_it(make_home, file):
    home = make_home().start()
    home.create().suspend()
    home.cli("down")  # A server would build the image again.
    for pattern in ("sandboxes/*/suspended/guest.state", "images/seed-*/template"):
        [path] = home.paths.home.glob(pattern)
        with moved_away(path, sound := file.with_name("sound")):
            shutil.copyfile(sound, path)  # The sound one has other names, in the cache too.
            flip(path, 1)
            with pytest.raises(HostError, match=f"{path.name}` does not match.*To repair it"):
                back_up(home.paths.home, file)
    assert not file.exists()


@pytest.mark.in_memory
def test_a_key_that_does_not_open_env_or_secrets_is_noticed(server, file, tmp_path):
    box = server.create(env={"TOKEN": "hush"})
    box.stop()
    snapshot = box.checkpoint()
    paths, before = paths_of(server.paths.home), inspection.read(server.paths.database)
    secret = Credential.create("hush", url=server.url, token=server.token)
    found = inspection.read(paths.database)
    secret.delete()
    assert (keys.missing(paths, SETTINGS, found), keys.lacking(paths, SETTINGS, found)) == (
        None,
    ) * 2

    with moved_away(paths.secret_key, tmp_path / "key"):
        envs = f"the `env` of {box.id}, {snapshot.id}"
        assert envs in keys.lacking(paths, SETTINGS, before)
        assert secret.id in keys.lacking(paths, SETTINGS, found)
        with pytest.raises(HostError, match=f"{envs} is not in the home"):
            back_up(paths.home, file)
    assert not file.exists()


@pytest.mark.in_memory
def test_what_the_database_does_not_know_is_held_too(make_home, file, twin):
    home = make_home().start()
    box = home.create()
    snapshot = box.checkpoint()
    home.cli("down")
    for table in ("snapshots", "sandboxes"):
        home.query(f"DELETE FROM {table}")

    back_up(home.paths.home, file)
    restore(file, twin.paths.home)
    for folder in (f"sandboxes/{box.id}", f"snapshots/{snapshot.id}"):
        ours, theirs = (
            snapshot_format.checksum(each.paths.home / folder / "disk") for each in (home, twin)
        )
        assert ours == theirs

    (home.paths.sandboxes / box.id / "sandbox.json").unlink()
    with pytest.raises(HostError, match=f"the orphan {box.id} had no record"):
        back_up(home.paths.home, file)
