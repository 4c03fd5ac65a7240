"""An operator's own kernel, and a sandbox that moves to it."""

import shutil

import pytest

from spacebox.host import files
from spacebox.images.debian import Debian
from spacebox.node.host_assets import host_arch
from tests.support.home import CACHE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def test_a_cold_boot_takes_the_operators_kernel_and_its_modules(make_home, tmp_path):
    (root := tmp_path / "debian").mkdir()
    arch = host_arch()
    # This one is not the cloud kernel, and its modules are compressed.
    Debian("trixie", arch).unpack([f"linux-image-{arch.debian}"], root, print)
    (image,), (modules,) = root.glob("boot/vmlinuz-*"), root.glob("usr/lib/modules/*")
    shutil.rmtree(modules / "kernel/drivers/gpu")
    shutil.copytree(CACHE / "images", tmp_path / "cache/images", copy_function=files.link_or_copy)
    home = make_home(cache=tmp_path / "cache", warm_pool_size=0)
    box = home.start().create()
    box.files.write("file", "kept")
    before = box.info.kernel
    home.kill()

    home.env["SPACEBOX_GUEST_KERNEL"] = str(root / "boot")
    assert b"guest_kernel names no file" in home.cli("setup", check=False).stderr
    home.env |= {"SPACEBOX_GUEST_KERNEL": str(image), "SPACEBOX_GUEST_KERNEL_MODULES": str(modules)}
    home.cli("setup")
    home.start()
    assert box.refresh().kernel == before != modules.name
    box.stop()
    box.boot()
    for each in (box, home.create()):
        assert each.info.kernel == modules.name
        script = "uname -r; : < /dev/net/tun; grep -c ^tun /proc/modules"
        assert each.run(script).check().stdout.split() == [modules.name, "1"]
    assert box.files.read_text("file") == "kept"
    files.remove_tree(root)
