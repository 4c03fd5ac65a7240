"""What new sandboxes start from, on the in-memory runtime."""

import os

import pytest

from spacebox import Dataset, FailedPreconditionError, Template
from spacebox.host.checksums import folders
from tests.integration.node.integrity import stalling
from tests.integration.node.integrity.helpers import bytes_read, doctor, flip, one, rot, truncate
from tests.integration.server.reading import metrics
from tests.support import oci
from tests.support.home import eventually
from tests.support.in_memory.home import InMemoryHome

REBUILDABLE = {
    "images/system-*/kernel": flip,
    "images/system-*/initrd": truncate,
    "images/system-*/build-id": truncate,
    "images/system-*/tools": flip,
    "images/seed-*/template": truncate,
    "images/seed-*/manifest.json": truncate,
    "bases/seed-*/base.state": lambda path: flip(path, keep_times=True),
    "bases/*/base.state": os.unlink,
    "bases/seed-*/disk": flip,
    "bases/seed-*/shape.json": truncate,
}


def newest(home, pattern):
    return max(home.paths.home.glob(pattern), key=lambda path: path.parent.stat().st_mtime_ns)


def access(home):
    return {"url": home.url, "token": home.token}


def test_creates_read_nothing_again_whoever_else_links_to_the_files(home, tmp_path):
    home.start().create().delete()
    assert (once := bytes_read(home))
    other = InMemoryHome(home.paths.cache, tmp_path / "other").start()
    try:
        for each in (other, home, other, home):
            box = each.create()
            box.stop()
            box.boot()
            box.delete()
        assert (bytes_read(home), bytes_read(other)) == (once, 0)
    finally:
        other.close()
    home.kill()
    home.start().create()
    assert bytes_read(home) == 0


def test_a_create_builds_again_whatever_is_damaged(home):
    home.start().create().delete()
    for pattern, damage in REBUILDABLE.items():
        damage(path := newest(home, pattern))
        assert Template.list(**access(home))
        box = home.create()
        assert (box.info.boot_mode, box.run("echo hi").stdout) == ("snapshot", "hi\n"), pattern
        assert not folders.faults(path.parent, reread=True), pattern
        box.delete()


def test_doctor_finds_what_no_time_shows_and_the_server_or_setup_heals_it(home):
    home.start().create(template="base").delete()
    home.create().delete()
    assert not doctor(home)
    for pattern in (patterns := ["images/seed-*/template", "bases/seed-*/base.state"]):
        rot(one(home.paths.home, pattern), home.paths.cache)
    said = doctor(home)
    assert all(str(one(home.paths.home, pattern)) in said for pattern in patterns)
    assert "(spacebox setup)" in said
    home.create().delete()
    assert not doctor(home)

    for pattern in ("images/system-*/tools", "images/base-*/template", "bases/base-*/base.state"):
        rot(one(home.paths.home, pattern), home.paths.cache)
    assert b"does not match its checksum" in home.cli("setup").stderr
    assert not doctor(home)


def test_a_server_starts_beside_a_damaged_image(home):
    box = home.start().create()
    home.kill()
    truncate(seed := one(home.paths.home, "images/seed-*/template"))
    home.start()
    assert (box.run("echo hi").stdout, bool(folders.faults(seed.parent))) == ("hi\n", True)


@pytest.mark.parametrize("pattern", ["bases/seed-*/base.state", "images/seed-*/template"])
def test_a_pooled_vm_is_not_handed_out_once_its_files_are_damaged(home, pattern):
    home.env["SPACEBOX_WARM_POOL_SIZE"] = "1"
    home.start()
    eventually(lambda: metrics(home)("warm_pool_vms", kind="ready"))
    pooled = [jail.monitor for jail in home.pooled]
    flip(path := one(home.paths.home, pattern))
    with path.open("rb") as damaged:  # So that no new file gets its inode's number.
        box = home.create()
        link = home.paths.sandboxes / box.id / path.name
        assert not os.path.samestat(link.stat(), os.fstat(damaged.fileno()))
    assert metrics(home)("warm_pool_requests_total", result="hit") == 1
    assert home.jail(box.id).monitor not in pooled


def test_a_sound_base_outlasts_a_slow_restore_but_not_three_in_a_row(home):
    home.env["SPACEBOX_AGENT_TIMEOUT_SECONDS"] = "1"
    home.start(stalling.__name__).create()

    def create(*, slow):
        (home.paths.home / "stall").touch() if slow else (home.paths.home / "stall").unlink()
        return home.create().info.boot_mode

    with one(home.paths.home, "bases/*/base.state").open("rb") as base:
        modes = [create(slow=slow) for slow in (True, False, True, True)]
        assert modes == ["cold", "snapshot", "cold", "cold"]
        assert os.path.samestat(
            one(home.paths.home, "bases/*/base.state").stat(), os.fstat(base.fileno())
        )
    assert create(slow=True) == "cold"
    assert not list(home.paths.home.glob("bases/*/base.state"))
    assert create(slow=False) == "snapshot"


def test_a_damaged_dataset_or_release_is_refused_kept_and_can_be_made_again(home, tmp_path):
    home.start()
    (note := tmp_path / "note").write_text("text")
    archive = oci.docker_archive(tmp_path / "image.tar", oci.Image([oci.busybox_layer()]))
    for key, fix, make, options in (
        (
            "dataset",
            "upload",
            lambda: Dataset.upload("set", note, **access(home)),
            {"datasets": {"/data": "set"}},
        ),
        (
            "sha256",
            "build",
            lambda: Template.build("own", archive=archive, **access(home)),
            {"template": "own"},
        ),
    ):
        make()
        flip(image := one(home.paths.templates, f"{key}:*/template"), 200)
        with pytest.raises(
            FailedPreconditionError, match=f"(?i)damaged.*{fix} .* again"
        ) as refused:
            home.create(**options)
        assert refused.value.details["reason"] == "image_damaged"
        assert f"{image} does not match its checksum ({fix}" in doctor(home)
        make()
        assert home.create(**options).run("echo hi").stdout == "hi\n"
    assert not doctor(home)
