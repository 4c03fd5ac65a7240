"""The driver's requests and failure handling: on the stand-in, and on Firecracker where it runs."""

import asyncio
import os
from contextlib import suppress

import pytest

from spacebox.config import loader
from spacebox.config.settings import Settings
from spacebox.host import files, sockets
from spacebox.host.arch import ARCHES
from spacebox.host.disk import space
from spacebox.host.isolation.jail import Jail
from spacebox.model.errors import CapacityError
from spacebox.model.sandbox.spec import MIB, Shape
from spacebox.node.host_assets import AssetBuilder
from spacebox.node.storage.drives import DISK, instance_spec
from spacebox.runtime.base import InstanceError
from spacebox.runtime.microvm.firecracker import Firecracker
from spacebox.runtime.microvm.firecracker_api import API_SECONDS, dial_guest
from spacebox.runtime.microvm.firecracker_binary import Binary
from spacebox.runtime.microvm.vm import DEVICES, DIRTY, KERNEL_FILES, LAYOUT, MEMORY, MERGED, PAGES
from tests.integration.runtime.firecracker.stand_in import StandInJailer

SHAPE = Shape(vcpu=1, memory_mib=192, disk_mib=16)


class Rig:
    def __init__(self, runtime, system, image, directory, jailer=None):
        self.runtime, self.jailer = runtime, jailer
        self._system, self._image, self._directory = system, image, directory

    def vm(self, name, shape=SHAPE, base=None):
        (place := self._directory / f"test-{os.getpid()}-{name}").mkdir()
        spec = instance_spec(place, shape)
        files.link_or_copy(self._image, spec.image.file)
        self.runtime.prepare(spec, self._system, base)
        return spec


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    for name in ("empty", *LAYOUT.system):
        (tmp_path / name).touch()
    binary, jailer = Binary(tmp_path / "empty", "Firecracker v1.15.1", True, ""), StandInJailer()
    monkeypatch.setattr(Jail, "find", jailer.find)
    runtime = Firecracker(binary, ARCHES["x86_64"], jailer, Settings(), network=True)
    yield Rig(runtime, tmp_path, tmp_path / "empty", tmp_path, jailer)
    for jail in jailer.jails:
        jail.end()


@pytest.fixture
def real(request, tmp_path):
    if request.config.getoption("expect_runtime") != "firecracker/kvm":
        pytest.skip("needs Firecracker and KVM: make test-firecracker")
    paths, settings = loader.load()
    host = AssetBuilder(paths, settings).build()
    assert host.runtime.name == "firecracker", host.runtime_notes
    return Rig(host.runtime, host.assets.system, host.assets.image("seed"), tmp_path)


@pytest.fixture(params=["stand_in", "real"])
def rig(request):
    return request.getfixturevalue(request.param)


async def wait_for_guest(machine):
    async with asyncio.timeout(API_SECONDS):
        while True:
            with suppress(OSError):
                (await machine.connect()).close()
                return
            await asyncio.sleep(0.002)


def test_boot_pause_save_and_restore(rig):
    async def check_devices(machine):
        found = await machine.api.call("GET", "/vm/config")
        assert found["machine-config"]["mem_size_mib"] == SHAPE.memory_mib
        assert found["machine-config"]["track_dirty_pages"] is True
        assert found["entropy"]["rate_limiter"]["bandwidth"]["size"] == MIB
        (card,) = found["network-interfaces"]
        for direction in ("rx", "tx"):
            assert card[f"{direction}_rate_limiter"]["bandwidth"]["size"] == 250 * MIB
        drives = {drive["drive_id"]: drive for drive in found["drives"]}
        assert {name for name, drive in drives.items() if not drive["is_read_only"]} == {DISK}
        assert drives[DISK]["cache_type"] == "Writeback"
        for drive in drives.values():
            assert drive["rate_limiter"]["bandwidth"]["size"] == 500 * MIB
            assert drive["rate_limiter"]["ops"]["size"] == 20000

    async def main():
        base = rig.vm("base")
        machine = await rig.runtime.boot(base, for_base=True)
        try:
            await check_devices(machine)
            await wait_for_guest(machine)
            vsock = await sockets.connect(Jail.find(base.directory).reach("/vm/sockets/vsock"))
            with pytest.raises(ConnectionRefusedError):
                await dial_guest(vsock, 9)
            for change, paused in ((machine.pause, True), (machine.resume, False)):
                for _ in range(2):  # A step may be repeated after a crash.
                    await change()
                    assert await machine.is_paused() is paused
            with pytest.raises(InstanceError, match="after starting the microVM"):
                await machine.api.call("PUT", "/entropy", {})
            (saved := base.directory / "base").mkdir()
            await machine.save_base(base.disk, saved)
        finally:
            await machine.destroy()
        memory = (saved / MEMORY).stat()
        assert memory.st_blocks * 512 < memory.st_size == SHAPE.memory_mib * MIB

        clone = rig.vm("clone", base=saved)
        machine = await rig.runtime.start_from_base(clone)
        try:
            assert not await machine.is_paused()
            await check_devices(machine)
            await machine.pause()
            (folder := clone.directory / "saved").mkdir()
            size = SHAPE.memory_mib * MIB
            await machine.checkpoint(SHAPE, folder)
            (folder / DEVICES).chmod(0o444)
        finally:
            await machine.destroy()
        assert (folder / PAGES).stat().st_size < size / 2

        machine = await rig.runtime.restore(clone, folder)
        try:
            assert await machine.is_paused()
            await machine.resume()
            await wait_for_guest(machine)
        finally:
            await machine.destroy()

    asyncio.run(main())


def test_it_writes_no_memory_that_does_not_fit(stand_in):
    async def main():
        vm = stand_in.vm("vm")
        machine = await stand_in.runtime.boot(vm)
        await machine.pause()
        (folder := vm.directory / "saved").mkdir()
        (folder / PAGES).write_bytes(b"pages")
        files.create_sparse(vm.directory / MEMORY, SHAPE.memory_mib * MIB)
        with space.keeping_free([vm.directory], 2**60):
            with pytest.raises(CapacityError, match="no room for the sandbox's memory"):
                await machine.checkpoint(SHAPE, folder)
            assert space.allocated(vm.directory / DIRTY) == 0
            await machine.destroy()
            with pytest.raises(CapacityError, match="no room for a copy"):
                await stand_in.runtime.restore(vm, folder)
        assert not (vm.directory / MERGED).exists()

    asyncio.run(main())


def test_what_is_refused(rig):
    drive = {"drive_id": "d", "is_root_device": False}
    load = {"snapshot_path": "/x", "mem_backend": {"backend_type": "File", "backend_path": "/x"}}
    refusals = [
        ("PUT", "/nowhere", {}, "Invalid request"),
        ("PUT", "/machine-config", {"vcpu_count": 1}, "missing field"),
        ("PUT", "/machine-config", {"vcpu_count": 1, "mem_size_mib": 128, "x": 1}, "unknown field"),
        ("PUT", "/drives/other", drive | {"path_on_host": "/vm/disk"}, "does not match"),
        ("PUT", "/drives/d", drive | {"path_on_host": "/etc/passwd"}, "/etc/passwd"),
        ("PUT", "/drives/d", drive | {"path_on_host": "/vm/tools"}, "/vm/tools"),  # For writing.
        ("PUT", "/network-interfaces/x", {"iface_id": "x", "host_dev_name": "x"}, "(?i:tap)"),
        ("PATCH", "/vm", {"state": "Paused"}, "before starting the microVM"),
        ("PUT", "/actions", {"action_type": "InstanceStart"}, "without kernel configuration"),
    ]

    async def main():
        async with rig.runtime.launch(rig.vm("idle"), KERNEL_FILES, []) as machine:
            for method, path, body, fault in refusals:
                with pytest.raises(InstanceError, match=f"refused {method} {path}: .*{fault}"):
                    await machine.api.call(method, path, body)
            await machine.api.call("PUT", "/machine-config", {"vcpu_count": 1, "mem_size_mib": 128})
            with pytest.raises(InstanceError, match="not allowed after configuring"):
                await machine.api.call("PUT", "/snapshot/load", load)
            with pytest.raises(InstanceError, match="no running VM"):
                await machine.is_paused()
            await machine.destroy()
        with pytest.raises(InstanceError, match="failed at PATCH /vm"):
            await machine.pause()

    asyncio.run(main())


def test_too_many_cpus_are_refused_in_firecrackers_words(rig):
    vm = rig.vm("wide", Shape(33, 128, 16))
    with pytest.raises(InstanceError, match="number of vCPUs"):
        asyncio.run(rig.runtime.boot(vm))
    assert not (vm.directory / "jail.json").exists()


def test_a_damaged_snapshot_is_an_error_and_leaves_no_jail(rig):
    vm = rig.vm("damaged")
    for name in (MEMORY, DEVICES):
        (vm.directory / name).write_bytes(b"damaged")
    with pytest.raises(InstanceError, match="PUT /snapshot/load"):
        asyncio.run(rig.runtime.start_from_base(vm))
    assert not (vm.directory / "jail.json").exists()


@pytest.mark.parametrize(
    ("reply", "why"),
    [
        (b"", "closed the connection"),
        (b"garbage\r\n\r\n", "illegal status line"),
        (b"HTTP/1.1 200 \r\nContent-Length: 9999999\r\n\r\n" + bytes(2**20), "too large"),
        (b'HTTP/1.1 400 \r\nContent-Length: 12\r\n\r\n{"error": "\n', "control character"),
        (b"HTTP/1.1 503 \r\nContent-Length: 2\r\n\r\n[]", "503"),
    ],
    ids=["nothing", "garbage", "huge", "not JSON", "no fault message"],
)
def test_a_vmm_that_answers_nonsense(stand_in, reply, why):
    stand_in.jailer.raw_reply = reply
    with pytest.raises(InstanceError, match=f"PUT /machine-config: .*{why}"):
        asyncio.run(stand_in.runtime.boot(stand_in.vm("broken")))
