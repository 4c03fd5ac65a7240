"""`setup --update`, on the in-memory runtime."""

import json
import time

import pytest

from spacebox import SpaceboxError
from spacebox.host.checksums import folders
from spacebox.images.recipes import FETCHED_AT
from tests.integration.node.integrity.helpers import doctor, one


def updates(home):
    checks = json.loads(home.cli("doctor", "--json", check=False).stdout)
    return next(each for each in checks if each["name"] == "updates")


def test_an_update_reaches_a_running_server_and_each_cold_boot(home):
    def is_current(box, name):
        image = one(home.paths.home, f"images/{'seed' if name == 'template' else 'system'}-*")
        return (home.paths.sandboxes / box.id / name).samefile(image / name)

    old, asleep = home.start().create(), home.create()
    old.files.write("file", "kept")
    asleep.suspend()
    assert updates(home)["status"] == "ok"
    (stamp := one(home.paths.home, "images/system-*") / FETCHED_AT).unlink()
    stamp.write_text(str(time.time() - 45 * 86400))
    (stamp.parent / folders.FILE).unlink()
    folders.record(stamp.parent)
    assert (updates(home)["fix"], "system (45 days)" in updates(home)["detail"]) == (
        "spacebox setup --update",
        True,
    )

    home.cli("setup", "--update")
    assert updates(home)["status"] == "ok"
    new = home.create()
    assert new.info.boot_mode == "snapshot"
    assert all(is_current(new, name) for name in ("kernel", "tools", "template"))
    asleep.wake()
    assert not is_current(asleep, "kernel"), "saved memory needs its own kernel"
    old.stop()
    old.boot()
    assert [is_current(old, name) for name in ("kernel", "tools", "template")] == [
        True,
        True,
        False,
    ]
    assert old.files.read_text("file") == "kept"


def test_a_boot_that_fails_after_an_update_leaves_no_damage(home):
    box = home.start().create()
    box.stop()
    tools = one(home.paths.home, "images/system-*/tools")
    for path in (tools, tools.with_name(folders.FILE)):
        path.unlink()
    tools.write_text("a newer agent")
    folders.record(tools.parent)
    (disk := home.paths.sandboxes / box.id / "disk").rename(moved := home.paths.home / "disk")
    with pytest.raises(SpaceboxError):
        box.boot()
    moved.replace(disk)
    assert (home.paths.sandboxes / box.id / "tools").samefile(tools)
    assert not doctor(home)
