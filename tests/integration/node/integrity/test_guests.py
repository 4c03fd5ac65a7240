"""With real VMs, on copies of the real images."""

import mmap
import shutil

import pytest

from spacebox.config.settings import Settings
from spacebox.host import files
from spacebox.images.recipes import REQUIRED
from spacebox.node.host_assets import AssetBuilder
from tests.integration.node.integrity.helpers import bytes_read, doctor, flip, one, truncate


@pytest.fixture
def home(box, server, make_home, tmp_path):
    """Its cache has copies of the shared server's images and of its sandbox's base."""
    keys = map(AssetBuilder(server.paths, Settings()).recipes.keys.get, REQUIRED)
    memory = server.paths.sandboxes / box.id / "memory"
    bases = [each for each in server.paths.home.glob("bases/*/memory") if each.samefile(memory)]
    wanted = [server.paths.home / "images" / key for key in keys] + [each.parent for each in bases]
    wanted += [*server.paths.cache.glob("trials/[!.]*"), *server.paths.cache.glob("programs/[!.]*")]
    for folder in wanted:
        (copy := tmp_path / "cache" / folder.parent.name / folder.name).mkdir(parents=True)
        for file in folder.iterdir():
            files.copy_sparse(file, copy / file.name)
            shutil.copymode(file, copy / file.name)
    yield make_home(cache=tmp_path / "cache", warm_pool_size=0)
    files.remove_tree(tmp_path / "cache")


def test_a_changed_byte_in_a_bases_memory_reaches_no_guest(home):
    first = home.start().create()
    passwd, once = first.run("cat /etc/passwd").stdout, bytes_read(home)
    first.delete()
    home.create().delete()
    assert bytes_read(home) == once

    memory = one(home.paths.home, "bases/*/memory")
    with memory.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        extents = list(files.extents(file.fileno()))
        line = passwd.encode()[:64]
        places = [each for span in extents for each in _find_all(content, line, *span)]
    assert places
    for place in places:
        flip(memory, place + 1, keep_times=True)
    second = home.create()
    assert (second.run("cat /etc/passwd").stdout, second.info.boot_mode) == (passwd, "snapshot")
    assert "a base snapshot is damaged" in home.log


@pytest.mark.slow
def test_a_truncated_tools_drive_is_built_again_and_an_old_disk_boots_on_it(server, home, tmp_path):
    for folder in server.paths.cache.glob("images/[!.]*"):
        if folder.name.startswith(("python-", "kernel-")):  # So that nothing is downloaded.
            shutil.copytree(folder, tmp_path / "cache/images" / folder.name)
    box = home.start().create()
    box.run("echo kept > file").check()
    box.stop()
    truncate(tools := one(home.paths.home, "images/system-*/tools"))
    assert f"{tools} does not match its checksum" in doctor(home)
    home.cli("setup")
    box.boot()
    assert box.files.read_text("file") == "kept\n"
    assert not doctor(home)

    # And the home needs nothing from the cache.
    home.kill()
    files.remove_tree(tmp_path / "cache")
    assert home.start().create().info.boot_mode == "snapshot"
    assert not (tmp_path / "cache/images").exists()


def _find_all(content, text, start, end):
    while (start := content.find(text, start, end)) >= 0:
        yield start
        start += 1
