"""Nothing is deleted because its record is gone, and what `doctor` says to do about it works."""

import json
import re
import sqlite3
from contextlib import closing, suppress

import httpx
import pytest

from spacebox import Dataset, FailedPreconditionError, Template
from tests.support import oci
from tests.support.home import WAIT

DYING = "tests.system.recovery.dying_builder"
TEMPLATES = "/admin/api/v1/templates"
KEEPER = "while read -r word; do all=$all$word; echo $all; done"


def fixes(home):
    """By orphan, the commands that `doctor` gives to recover it and to remove it."""
    checks = json.loads(home.cli("doctor", "--json", check=False).stdout)
    found = [
        [command.split() for command in re.findall(r"`spacebox ([^`]+)`", each["fix"])]
        for each in checks
        if (each["name"], each["status"]) == ("orphans", "warn")
    ]
    return {recover[-1]: (recover, remove) for recover, remove in found}


def orphans(home):
    return {each["id"] for each in json.loads(home.cli("orphans", "ls", "--json").stdout)}


def stored(home):
    folders = home.paths.sandboxes, home.paths.snapshots, home.paths.templates
    return {path.name for folder in folders for path in folder.glob("[!.]*")}


def lose_database(home):
    for file in home.database_files():
        file.unlink()


def copy_database(home, target):
    with (
        closing(sqlite3.connect(home.paths.database)) as source,
        closing(sqlite3.connect(target)) as copy,
    ):
        source.backup(copy)


def remembering(box):
    box.files.write("file", "on disk")
    keeper = box.start(KEEPER, stdin=True)
    keeper.write("a\n")
    assert next(iter(keeper)).text == "a\n"
    return keeper.id


def remembers(home, sandbox_id, process_id):
    process, text = home.connect(sandbox_id).process(process_id), ""
    process.write("b\n")
    for output in process:
        if (text := text + output.text).endswith("b\n"):
            break
    return text.split()[-1] == "ab"


@pytest.mark.in_memory
@pytest.mark.parametrize("how", ["missing", "empty", "without rows"])
def test_a_used_home_refuses_a_new_database(make_home, how):
    home = make_home().start()
    box = home.create()
    home.kill()
    copy_database(home, kept := home.paths.home / "kept")
    lose_database(home)
    if how == "empty":
        home.paths.database.touch()
    if how == "without rows":
        allowed = home.env | {"SPACEBOX_ALLOW_NEW_DATABASE": "true"}
        home.cli("keys", "create", env=allowed)
    else:
        assert b"has been used" in home.cli("keys", "create", check=False).stderr
    refused = home.cli("serve", "--listen", "127.0.0.1:0", check=False, timeout=60)
    assert (refused.returncode, b"SPACEBOX_ALLOW_NEW_DATABASE=true" in refused.stderr) == (1, True)
    assert home.paths.database.exists() == (how != "missing")
    checks = json.loads(home.cli("doctor", "--json", check=False).stdout)
    assert [each["status"] for each in checks if each["name"] == "database"] == ["fail"]
    lose_database(home)
    kept.rename(home.paths.database)
    assert home.start().connect(box.id).run("echo hi").stdout == "hi\n"


@pytest.mark.in_memory
def test_what_is_newer_than_a_restored_database_is_kept(make_home):
    home = make_home().start()
    copy_database(home, older := home.paths.home / "older")
    box, unwanted = home.create(), home.create()
    box.files.write("file", "on disk")
    good, bad = box.checkpoint(), box.checkpoint()
    home.kill()
    lose_database(home)
    older.rename(home.paths.database)
    before = stored(home)
    home.start()
    assert (home.sandboxes(), stored(home)) == ([], before)
    assert all(each in home.log for each in before)
    todo = fixes(home)
    assert todo.keys() == before
    assert b"no organization" in home.cli(*todo[box.id][0], "--org", "x", check=False).stderr
    for each in (unwanted.id, bad.id):
        home.cli(*todo[each][1])
    for each in (box.id, good.id):
        home.cli(*todo[each][0])
    assert (stored(home), orphans(home)) == ({box.id, good.id}, set())
    assert b"not an orphan" in home.cli("orphans", "rm", good.id, check=False).stderr
    assert box.refresh().state == "suspended"  # With its memory.
    box.wake()
    assert box.files.read_text("file") == home.create(snapshot=good.id).files.read_text("file")


@pytest.mark.in_memory
def test_a_used_home_gets_no_new_secret_key_unasked(make_home, tmp_path):
    home = make_home().start()
    box = home.create(env={"A": "b"})
    home.kill()
    home.paths.secret_key.rename(tmp_path / "key")
    assert b"secret-key is missing" in home.cli("ls", check=False).stderr
    assert not home.paths.secret_key.exists()
    (tmp_path / "key").rename(home.paths.secret_key)
    home.start()
    assert box.run("printenv A").stdout == "b\n"


@pytest.mark.in_memory
def test_a_sandbox_with_neither_row_nor_record_comes_back_with_its_disk(make_home):
    home = make_home(allow_new_database=True).start()
    (box := home.create()).files.write("/file", "on disk", user="root")
    box.stop()
    home.kill()
    lose_database(home)
    (home.paths.sandboxes / box.id / "sandbox.json").unlink()
    home.start().cli(*fixes(home)[box.id][0])
    home.kill()
    home.start().cli("start", box.id)
    (box := home.connect(box.id)).suspend()
    box.wake()
    assert box.files.read_text("/file") == "on disk"


@pytest.mark.in_memory
@pytest.mark.parametrize("text", [None, "{"], ids=["missing", "damaged"])
def test_a_sandbox_that_lost_its_record_keeps_its_disk_and_memory(make_home, text):
    home = make_home().start()
    boxes = running, suspended, stopped, unwanted = [home.create(env={"A": "b"}) for _ in range(4)]
    processes = [remembering(each) for each in boxes]
    suspended.suspend()
    stopped.stop()
    home.kill()
    for each in boxes:
        (record := home.paths.sandboxes / each.id / "sandbox.json").unlink()
        if text:
            record.write_text(text)
    assert running.id.encode() in home.cli("down", check=False).stderr
    home.start()
    assert {each.refresh().state for each in boxes} == {"failed"}
    assert "spacebox doctor" in stopped.info.failure_message
    with pytest.raises(FailedPreconditionError, match="Its disk is kept"):
        stopped.boot()
    todo = fixes(home)
    home.cli(*todo[unwanted.id][1])
    for each in boxes[:3]:
        home.cli(*todo[each.id][0])
        home.cli("start", each.id)
        assert each.run("cat file; printenv A").stdout == "on diskb\n"
    assert remembers(home, running.id, processes[0])
    assert remembers(home, suspended.id, processes[1])
    assert (stored(home), orphans(home)) == ({each.id for each in boxes[:3]}, set())


@pytest.mark.in_memory
@pytest.mark.parametrize("action", ["create", "delete"])
def test_what_the_first_release_left_half_done_is_finished(make_home, action):
    """It marked nothing on disk, so the database's operation is the only record."""
    home = make_home().start()
    box = home.create()
    home.kill()
    (home.paths.sandboxes / box.id / "sandbox.json").unlink()
    abandoned = home.jail(box.id)
    home.query("UPDATE sandboxes SET state = ?", f"{action[:-1]}ing")
    home.query("UPDATE operations SET action = ?, state = 'running', completed_at = NULL", action)
    [(operation,)] = home.query("SELECT id FROM operations")
    with home.start().http() as api:
        assert api.get(f"/v1/operations/{operation}", headers=WAIT).json()["state"] == "succeeded"
    assert home.jail(box.id) != abandoned
    assert (stored(home), orphans(home)) == ({box.id} if action == "create" else set(), set())


def build(home, name, directory):
    image = oci.Image([oci.layer(oci.file("name", name.encode()))], {"Env": [f"NAME={name}"]})
    archive = oci.docker_archive(directory / f"{name}.tar", image)
    return Template.build(name, archive=archive, url=home.url, token=home.token).content_hash


def upload(home, name, directory):
    (file := directory / name).write_text(name)
    Dataset.upload(name, file, url=home.url, token=home.token)
    return home.query("SELECT key FROM datasets WHERE name = ?", name)[0][0]


@pytest.mark.in_memory
def test_a_new_database_erases_no_template_or_dataset(make_home, tmp_path):
    home = make_home().start()
    template, old_template = (build(home, name, tmp_path) for name in ("one", "two"))
    dataset, old_dataset = (upload(home, name, tmp_path) for name in ("one", "two"))
    home.kill()
    lose_database(home)
    home.env["SPACEBOX_ALLOW_NEW_DATABASE"] = "true"
    home.start().kill()
    del home.env["SPACEBOX_ALLOW_NEW_DATABASE"]  # Once is enough.
    where = {"url": home.start().url, "token": home.token}
    Template.prune(**where)
    todo = fixes(home)
    assert todo.keys() == stored(home) == {template, old_template, dataset, old_dataset}
    home.cli(*todo[old_template][1], old_dataset)
    assert home.cli(*todo[template][0], "--name", "back").stdout == b"back\n"
    name = home.cli(*todo[dataset][0]).stdout.decode().strip()
    box = home.create(template="back", datasets={"/data": name})
    assert box.run("printenv NAME").stdout == "one\n"
    assert (home.paths.sandboxes / box.id / "dataset0").samefile(
        home.paths.templates / dataset / "template"
    )
    Template.delete("back", **where)
    Dataset.delete(name, **where)
    assert (stored(home), orphans(home)) == ({box.id}, set())


@pytest.mark.in_memory
def test_a_kill_leaks_no_template_or_dataset(make_home, tmp_path):
    def killed(when, method, path, **body):
        """Returns what is on disk at that instant."""
        (home.paths.home / "die").write_text(when)
        with home.http() as api, suppress(httpx.TransportError):
            api.request(method, path, **body)
        home.process.wait(60)
        return stored(home)

    home = make_home().start(DYING)
    template, dataset = build(home, "t", tmp_path), upload(home, "d", tmp_path)
    assert len(killed("after", "PUT", "/v1/datasets/cut", content=oci.layer(oci.file("a")))) == 3
    assert stored(home.start(DYING)) == {template, dataset}

    recipe = {"origin": {"from_template": {"base": "t"}}, "steps": [{"env": {"vars": {"A": "b"}}}]}
    assert len(killed("after", "POST", f"{TEMPLATES}/t/builds", json={"recipe": recipe})) == 3
    home.query("UPDATE builds SET state = 'canceled', completed_at = 1 WHERE state = 'running'")
    assert stored(home.start(DYING)) == {template, dataset}

    assert killed("before", "DELETE", "/v1/datasets/d") == {template, dataset}
    assert stored(home.start(DYING)) == {template}
    assert killed("before", "DELETE", f"{TEMPLATES}/t") == {template}
    assert stored(home.start(DYING)) == set()


@pytest.mark.in_memory
def test_a_volume_that_the_database_has_lost_is_kept_and_recovered(make_home):
    home = make_home().start()
    (volume := home.create_volume()).files.write("file", "kept")
    home.query("DELETE FROM volumes")
    [orphan] = json.loads(home.cli("orphans", "ls", "--json").stdout)
    assert (orphan["id"], orphan["kind"]) == (volume.id, "volume")
    home.cli("orphans", "recover", volume.id, "--name", "found")
    assert (volume.refresh().name, volume.info.size_mib) == ("found", 64)
    assert volume.files.read_text("file") == "kept"
