"""What a cluster keeps, counts and collects, also when its database is new or too old."""

import asyncio
import json
import os
from contextlib import closing

import psycopg
import pytest

from spacebox import Dataset, Template
from spacebox.blobs.catalog import Catalog
from spacebox.blobs.storage import Storage
from spacebox.model.sandbox.spec import MIB
from tests.integration.api.tenants import Tenant
from tests.integration.api.test_storage_quota import parts, put_blob
from tests.support.cluster.remote import RemoteHome, Services
from tests.support.home import eventually
from tests.system.recovery.test_orphans import build, fixes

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
    box.files.write("file", "on disk")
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
    assert (box.refresh().state, box.info.boot_mode) == ("running", "snapshot")
    assert box.files.read_text("file") == "on disk"
    box.delete()
    with home.create(snapshot=snapshot.id) as copy:
        assert copy.files.read_text("file") == "on disk"
    with home.create(datasets={"/data": "back"}) as reader:
        assert reader.files.read_text("/data/one") == "one"


def test_storage_is_counted_and_what_is_deleted_is_collected(home, tmp_path):
    def bundles():
        return asyncio.run(Catalog(Storage.open(url, home.backing.s3.env)).names("templates/"))

    url = home.backing.storage_url
    with closing(Tenant(home, storage_mib=8)) as tenant:
        statuses = [put_blob(tenant, os.urandom(3 * MIB)).status_code for _ in range(3)]
        assert (statuses, parts(tenant)) == ([200, 200, 429], {"build_cache": 6})
        tenant.call("POST", "/admin/api/v1/templates:prune")
        assert parts(tenant) == {}
    digest = build(home, "own", tmp_path)
    assert bundles().keys() == {f"templates/{digest}"}
    Template.delete("own", url=home.url, token=home.token)
    eventually(lambda: not bundles())
