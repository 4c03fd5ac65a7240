"""A cluster whose database is older than its nodes and its storage, or new."""

import json
from contextlib import closing

import psycopg
import pytest

from spacebox import Dataset, Template
from tests.cluster.remote import RemoteHome, Services
from tests.recovery.test_orphans import fixes, remembering, remembers
from tests.support import eventually

pytestmark = pytest.mark.cluster


@pytest.fixture
def home(tmp_path):
    with closing(Services(tmp_path / "services")) as services:
        home = RemoteHome(services, tmp_path / "home", default_memory_mib=256)
        with closing(home):
            yield home.start()


def copy_of_database(home):
    server, _, name = home.backing.database_url.rpartition("/")
    with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE older TEMPLATE {name}")
    return f"{server}/older"


def use_database(home, url):
    home.backing.database_url = home.replica.role_env["SPACEBOX_DATABASE_URL"] = url


def test_nothing_is_erased_that_the_database_has_forgotten(home, tmp_path):
    where = {"url": home.url, "token": home.token}
    home.kill()
    older = copy_of_database(home)
    box = home.start().create()
    process = remembering(box)
    snapshot = box.checkpoint()
    for name in ("one", "two"):
        (tmp_path / name).write_text(name)
        Dataset.upload(name, tmp_path / name, **where)
    [(wanted,), (unwanted,)] = home.query("SELECT key FROM datasets ORDER BY name")
    home.kill()

    use_database(home, home.backing.postgres.new_database())
    assert home.replica.launch().process.wait(60) == 1
    assert "has been used, but its database is new" in home.replica.log

    use_database(home, older)
    home.start()
    eventually(lambda: (home.paths.orphans / box.id).exists())
    Template.prune(**where)  # The leader collects.
    assert fixes(home).keys() == {box.id}
    assert b"SPACEBOX_DATABASE_URL" in home.cli("orphans", "recover", box.id, check=False).stderr
    env = home.env | home.role_env | {"SPACEBOX_ROLE": "node", "SPACEBOX_DATABASE_URL": older}

    def orphans(*args):
        return home.cli("orphans", *args, env=env).stdout

    listed = {each["id"] for each in json.loads(orphans("ls", "--json"))}
    assert listed == {box.id, snapshot.id, wanted, unwanted}
    orphans("rm", unwanted)
    orphans("recover", wanted, "--name", "back")
    orphans("recover", snapshot.id)
    orphans("recover", box.id)
    assert json.loads(orphans("ls", "--json")) == []
    home.cli("start", box.id)
    assert remembers(home, box.id, process)
    box.delete()
    with home.create(snapshot=snapshot.id) as copy:
        assert copy.files.read_text("file") == "on disk"
    with home.create(datasets={"/data": "back"}) as reader:
        assert reader.files.read_text("/data/one") == "one"
