"""Volumes in a backup, whoever holds them."""

import pytest

from spacebox import Volume
from spacebox.host import files
from spacebox.model.errors import HostError
from tests.integration.backup.helpers import back_up, restore


def test_each_comes_back_with_all_that_was_written(server, file, twin):
    names = ("free", "running", "suspended", "ephemeral")
    volumes = {name: server.create_volume(name) for name in (*names, "unused")}
    boxes = {
        name: server.create(volumes={"/data": name}, ephemeral=name == "ephemeral")
        for name in names
    }
    for name, box in boxes.items():
        box.run(f"echo {name} > /data/file").check()
    boxes["free"].delete()
    boxes["suspended"].suspend()

    back_up(server.paths.home, file)
    restore(file, twin.paths.home)
    twin.start()

    held = {each.name: list(each.holders) for each in twin.volumes() if each.holders}
    assert held == {name: [boxes[name].id] for name in ("running", "suspended")}
    (woken := twin.connect(boxes["running"].id)).wake()
    woken.run("echo more >> /data/file").check()
    woken.delete()
    twin.connect(boxes["suspended"].id).delete()
    found = {name: Volume.connect(name, url=twin.url, token=twin.token) for name in volumes}
    expected = {name: f"{name}\n" for name in names} | {"running": "running\nmore\n"}
    assert {name: found[name].files.read_text("file") for name in names} == expected
    assert found["unused"].files.list() == []


def test_one_whose_files_are_gone_makes_the_backup_incomplete(server, file):
    (volume := server.create_volume()).files.write("file", "lost")
    files.remove_tree(server.paths.volumes / volume.id)
    with pytest.raises(HostError, match="volume data had no files"):
        back_up(server.paths.home, file)
