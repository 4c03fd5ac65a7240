"""Sandboxes straight from a registry's image, and templates from sandboxes."""

import os
import socket
from contextlib import closing

import pytest

from spacebox import ForbiddenError, InvalidRequestError, NotFoundError, Sandbox, Template
from spacebox.guest.net import trust_paths
from tests.integration.api.tenants import Tenant
from tests.integration.node.builds.helpers import BuildingHome
from tests.support import oci, pulls
from tests.support.home import eventually


def image_with(text, **config):
    return oci.Image([oci.busybox_layer(), oci.layer(oci.file("version", text))], config)


def test_a_command_runs_straight_from_a_registry(shop, registry, logged_in):
    first = image_with("one", Env=["PATH=/bin", "WORD=image"], Entrypoint=["false"])
    reference = registry.push("direct:1", first)
    env = shop.env | {"REGISTRY_AUTH_FILE": os.environ["REGISTRY_AUTH_FILE"]}
    ran = shop.cli(
        "run", "--image", reference, "--", "sh", "-c", "cat /version; echo $WORD", env=env
    )
    assert ran.stdout == b"oneimage\n"
    assert b"spacebox: booting the image for the first time" in ran.stderr

    before, box = registry.log, shop.create(image=reference)
    assert registry.log == before
    assert (box.info.template, box.info.image_digest) == (reference, first.digest)
    assert box.info.boot_mode == "snapshot"
    assert [
        row[0] for row in shop.query("SELECT config ->> '$.image.sealed_login' FROM sandboxes")
    ] == [""]

    registry.push("direct:1", image_with("two"))
    assert shop.create(image=reference, pull=True).files.read_text("/version") == "two"
    Template.prune(**shop.where)
    assert not list(shop.paths.pulled_images.glob("[!.]*"))
    (child,) = box.fork()
    assert (child.files.read_text("/version"), child.info.image_digest) == ("one", first.digest)


def test_mistakes_say_what_to_do(shop, registry):
    with pytest.raises(NotFoundError, match=r"no template python; .*--image python:3\.12"):
        shop.create(template="python:3.12")
    with pytest.raises(InvalidRequestError, match="--image"):
        shop.create(template="example.com/python:3.12")
    with pytest.raises(InvalidRequestError, match="not an image reference"):
        shop.create(image="Python")
    with pytest.raises(InvalidRequestError, match="one of a template, an image"):
        shop.create(template="seed", image="python")
    with pytest.raises(ForbiddenError, match="a pull with no login"):
        shop.create(image=registry.push("private", image_with("")))
    assert shop.sandboxes() == []


def test_an_image_counts_as_storage_while_it_is_used(shop, registry, logged_in):
    reference = registry.push("large", image_with(os.urandom(8 * 2**20)))
    with closing(Tenant(shop, storage_mib=200)) as tenant:

        def used():
            return tenant.call("GET", "/v1/organization")["usage"]["storage_mib"]

        box = Sandbox.create(image=reference, disk_mib=64, url=shop.url, token=tenant.key)
        assert 64 + 8 < used() < 64 + 12
        box.delete()
        assert used() == 0
        held = set(shop.paths.bases.glob("pulled-*"))
        Template.prune(url=shop.url, token=tenant.key)
        assert len(held - set(shop.paths.bases.glob("pulled-*"))) == 1


def test_a_delete_ends_a_pull(make_home):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        home = make_home(private_registries=[pulls.address_of(silent)]).start()
        assert "deleted during its pull" in pulls.delete_during_a_pull(home, silent).text
        eventually(lambda: home.sandboxes() == [])


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("count", [4, pytest.param(200, marks=pytest.mark.slow)])
def test_many_images_share_a_base_and_push_out_no_template(count, registry, logged_in, tmp_path):
    base, cap_mib = oci.layer(oci.file("base", os.urandom(2**20))), 250
    home = BuildingHome(
        tmp_path / "home", **registry.settings, image_cache_mib=cap_mib, warm_pool_size=0
    )
    with closing(home.start()):
        home.create().delete()
        (popular,) = home.paths.bases.glob("seed-*/memory")
        inode = popular.stat().st_ino
        for number in range(count):
            image = oci.Image([base, oci.layer(oci.file("number", str(number)))])
            with home.create(image=registry.push(f"tasks:{count}-{number}", image)) as box:
                assert box.files.read_text("/number") == str(number)
            held = [*home.paths.home.glob("pulled/**/*"), *home.paths.bases.glob("pulled-*/*")]
            assert sum(path.stat().st_blocks for path in held) * 512 <= cap_mib * 2**20
        assert len(list(home.paths.bases.glob("pulled-*"))) < count
        assert popular.stat().st_ino == inode
    fetched = f'"GET /v2/tasks/blobs/{oci.digest_of(image.stored_layers[0])} '
    assert registry.log.count(fetched) == 1


CHANGES = """
rm /bin/cat; rm -r /usr/bin; mkdir /usr/bin; echo new > /usr/new; chown 5:6 /usr/new
mknod /var/lib/docker/whiteout c 0 0; head -c 9000000 /dev/urandom > /mnt/disk/large
"""
DESCRIBE = """
ls -d /bin/cat /usr/bin/env /usr/new; stat -c '%u:%g %F' /usr/new /var/lib/docker/whiteout
md5sum /mnt/disk/*; stat -f -c %T /mnt/disk; echo $FROM_BASE
"""


def test_a_sandbox_or_its_snapshot_becomes_a_template(shop):
    box = shop.create(template="busybox", env={"TOKEN": "secret"}, memory_mib=192, name="source")
    box.run(CHANGES).check()
    expected = box.run(DESCRIBE).stdout
    own_ca = box.files.read_text(trust_paths.ANCHOR).partition("-----END")[0]
    assert own_ca in box.files.read_text(trust_paths.BUNDLE)
    shop.cli("template", "commit", "source", "committed:v1")
    assert box.snapshots() == []
    copy = shop.create(template="committed:v1")
    assert (copy.run(DESCRIBE).stdout, copy.info.memory_mib) == (expected, 192)
    assert copy.run("echo $TOKEN").stdout == "\n"
    assert own_ca not in copy.files.read_text(trust_paths.BUNDLE)

    copy.run("rm /mnt/disk/large; echo small > /mnt/disk/small").check()
    copy.stop()
    snapshot = copy.checkpoint()
    Template.commit("committed", snapshot, **shop.where)
    assert shop.create(template="committed").run("ls /mnt/disk /usr/new").stdout.split() == [
        *("/usr/new", "/mnt/disk:", "small")
    ]
    other = shop.cli("keys", "create", "--org", "committers").stdout.decode().strip()
    with pytest.raises(NotFoundError):
        Template.commit("stolen", snapshot, url=shop.url, token=other)
