"""The Firecracker driver. It needs KVM."""

import asyncio
import os
import re
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from spacebox.config.settings import Settings
from spacebox.host import files, sockets
from spacebox.host.arch import Arch
from spacebox.host.disk import space
from spacebox.host.isolation import netns_helper
from spacebox.host.isolation.jail import LIBRARIES, Jailer, JailSpec
from spacebox.model.sandbox.spec import MIB, Accelerator
from spacebox.runtime import jailed
from spacebox.runtime.base import Capabilities, Drive, Driver, InstanceError, InstanceSpec
from spacebox.runtime.microvm import pages, vm
from spacebox.runtime.microvm.firecracker_api import API_SECONDS, FirecrackerApi, dial_guest
from spacebox.runtime.microvm.firecracker_binary import Binary
from spacebox.runtime.microvm.vm import DEVICES, DIRTY, KERNEL_FILES, MEMORY, MERGED, PAGES, STATE
from spacebox.util.tasks import first_completed, with_timeout

NAME = "firecracker"
AGENT_PORT = 1024
_PACKETS_PER_SECOND = 100_000

# A snapshot holds these paths and can't be pointed elsewhere, so every jail has the same ones.
_SOCKETS = "/vm/sockets"
_API = f"{_SOCKETS}/api"
_VSOCK = f"{_SOCKETS}/vsock"
_PROGRAM = "/vm/firecracker"
# What Firecracker reads on Arm, to describe the CPU to the guest.
_ARM_CPU = [Path("/sys/devices/system/cpu/cpu0", name) for name in ("cache", "regs")]
_KERNEL_ARGS = {
    # Firecracker emulates just enough of a keyboard controller to reset the guest.
    "x86_64": "reboot=k i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce",
    "aarch64": "swiotlb=noforce",
}
_LOAD: dict[str, Any] = {
    "snapshot_path": f"/vm/{DEVICES}",
    "mem_backend": {"backend_type": "File", "backend_path": f"/vm/{MEMORY}"},
    "track_dirty_pages": True,
}

Request = tuple[str, dict[str, Any]]


def _without_cpuid_bit(leaf: str, bit: int) -> dict[str, Any]:
    modifier = {"register": "ecx", "bitmap": f"0b{'x' * (31 - bit)}0{'x' * bit}"}
    return {"leaf": leaf, "subleaf": "0x0", "flags": 0, "modifiers": [modifier]}


# Hides VMX and SVM, which would open the host's code for nested virtualisation to the guest.
_NO_NESTING: Request = (
    "/cpu-config",
    {"cpuid_modifiers": [_without_cpuid_bit("0x1", 5), _without_cpuid_bit("0x80000001", 2)]},
)


class FirecrackerVm(vm.MicroVm):
    # Its block device reports every error to the guest, and has no setting for that.
    pauses_when_disk_full = False

    @property
    def api(self) -> FirecrackerApi:
        return FirecrackerApi(partial(self._open, _API))

    async def connect(self) -> socket.socket:
        # After a snapshot the guest resets its vsock connections, and may silently drop a new one
        # too. So we discard the first connection.
        (await self._dial()).close()
        return await self._dial()

    async def _dial(self) -> socket.socket:
        return await dial_guest(await self._open(_VSOCK), AGENT_PORT)

    async def pause(self) -> None:
        await self.api.call("PATCH", "/vm", {"state": "Paused"})

    async def resume(self) -> None:
        await self.api.call("PATCH", "/vm", {"state": "Resumed"})

    async def is_paused(self) -> bool:
        match await self.api.call("GET", "/"):
            case {"state": "Running" | "Paused" as state}:
                return bool(state == "Paused")
        raise InstanceError("Firecracker has no running VM")

    async def is_blocked_on_disk(self) -> bool:
        return False

    async def _rescan(self, drive: Drive) -> None:
        same_file = {"drive_id": drive.name, "path_on_host": f"/vm/{drive.name}"}
        await self.api.call("PATCH", f"/drives/{drive.name}", same_file)

    async def _write_base(self) -> None:
        # The first diff snapshot after a boot has all the memory that was touched. It loads as is,
        # and unlike a full snapshot it is sparse.
        paths = {"snapshot_path": f"/vm/{DEVICES}", "mem_file_path": f"/vm/{MEMORY}"}
        await self.pause()
        with space.reserved(self.directory / MEMORY, self._touched_bytes(), "a base snapshot"):
            await self.api.call("PUT", "/snapshot/create", {"snapshot_type": "Diff", **paths})

    async def _capture(self, memory_bytes: int) -> pages.DirtyMemory:
        # A diff snapshot marks clean pages by holes, which some filesystems don't keep exactly.
        exact = await asyncio.to_thread(files.keeps_exact_holes, self.directory, pages.PAGE)
        paths = {"snapshot_path": f"/vm/{STATE}", "mem_file_path": f"/vm/{DIRTY}"}
        dirty = self.directory / DIRTY
        size = min(self._touched_bytes(), memory_bytes) if exact else memory_bytes
        # DIRTY stays until the VM ends, so it is written only if the packed pages fit too.
        space.check(dirty, 2 * size, "the sandbox's memory")
        with space.reserved(dirty, size, "the sandbox's memory"):
            await self.api.call(
                "PUT", "/snapshot/create", {"snapshot_type": "Diff" if exact else "Full", **paths}
            )
        with dirty.open("rb") as file:
            if os.fstat(file.fileno()).st_size != memory_bytes:
                raise InstanceError("Firecracker saved memory of the wrong size")
            ranges = list(files.extents(file.fileno())) if exact else [(0, memory_bytes)]
        return pages.DirtyMemory(dirty, 0, ranges)

    def _touched_bytes(self) -> int:
        """Measure what the guest has written to, as the VMM's anonymous and swapped memory."""
        with suppress(FileNotFoundError, ProcessLookupError):
            if program := self._jail.program:
                status = Path(f"/proc/{program.pid}/status").read_text()
                return 1024 * sum(map(int, re.findall(r"(?:RssAnon|VmSwap):\s*(\d+)", status)))
        raise InstanceError("Firecracker has ended")

    async def wait_for_api(self) -> None:
        async def poll() -> None:
            while True:
                with suppress(OSError):
                    (await self._open(_API)).close()
                    return
                await asyncio.sleep(0.002)

        async def ended() -> None:
            await self.wait()
            raise InstanceError("Firecracker ended as it started")

        try:
            await with_timeout(first_completed(poll(), ended()), API_SECONDS)
        except TimeoutError:
            raise InstanceError("Firecracker did not come up") from None

    async def _open(self, path: str) -> socket.socket:
        return await sockets.connect(self._jail.reach(path))


DRIVER = Driver(layout=vm.LAYOUT, adopt=FirecrackerVm.adopt, flatten=vm.flatten)


class Firecracker:
    name = NAME
    accelerator: Accelerator = "kvm"
    capabilities = Capabilities(hardware_isolation=True, base_snapshots=True, builds=True)
    layout = vm.LAYOUT
    overhead_mib = 64
    prepare = staticmethod(vm.prepare)
    format_disk = staticmethod(vm.format_disk)

    def __init__(
        self, binary: Binary, arch: Arch, jailer: Jailer, settings: Settings, *, network: bool
    ) -> None:
        self._binary = binary
        self._arch = arch
        self._jailer = jailer
        self._settings = settings
        self._network = network

    @property
    def fingerprint(self) -> Sequence[str]:
        # The requests include the rate limits, which a snapshot keeps.
        requests = repr(self._boot_requests(vm.BLANK_SPEC))
        return [self._binary.version, self._binary.digest, vm.host_cpu(), requests]

    @property
    def compatibility(self) -> dict[str, str]:
        version = self._binary.version.rpartition(".")[0]
        return vm.compatibility(NAME, version, self.accelerator, network=self._network)

    async def boot(self, spec: InstanceSpec, *, for_base: bool = False) -> FirecrackerVm:
        outputs = [MEMORY, DEVICES] if for_base else []
        for name in outputs:
            (spec.directory / name).touch()
        async with self.launch(spec, KERNEL_FILES, outputs) as machine:
            for path, body in self._boot_requests(spec):
                await machine.api.call("PUT", path, body)
            return machine

    async def start_from_base(self, spec: InstanceSpec) -> FirecrackerVm:
        async with self.launch(spec, [MEMORY, DEVICES], []) as machine:
            await machine.api.call("PUT", "/snapshot/load", _LOAD | {"resume_vm": True})
            return machine

    async def restore(self, spec: InstanceSpec, folder: Path) -> FirecrackerVm:
        try:
            return await self._restore(spec, folder)
        except BaseException:
            for name in (MERGED, DIRTY):
                (spec.directory / name).unlink(missing_ok=True)
            raise

    async def _restore(self, spec: InstanceSpec, folder: Path) -> FirecrackerVm:
        sources = {DEVICES: folder / DEVICES, MEMORY: spec.directory / MEMORY}
        if (folder / PAGES).stat().st_size:
            # Firecracker reads the guest's memory as it loads, so merge the pages in first.
            sources[MEMORY] = merged = spec.directory / MERGED
            merged.unlink(missing_ok=True)
            await asyncio.to_thread(files.copy_sparse, spec.directory / MEMORY, merged)
            await asyncio.to_thread(pages.merge, folder / PAGES, merged)
            merged.chmod(0o444)
        async with self.launch(spec, [], [], sources) as machine:
            # Each capture adds to DIRTY, which must cover all that differs from MEMORY.
            os.truncate(spec.directory / DIRTY, spec.shape.memory_mib * MIB)
            await asyncio.to_thread(pages.merge, folder / PAGES, spec.directory / DIRTY)
            await machine.api.call("PUT", "/snapshot/load", _LOAD | {"resume_vm": False})
            return machine

    def trim(self) -> None:
        """Nothing is cached."""

    def close(self) -> None:
        """Nothing is cached."""

    @asynccontextmanager
    async def launch(
        self,
        spec: InstanceSpec,
        read_only: Sequence[str],
        writable: Sequence[str],
        elsewhere: Mapping[str, Path] | None = None,
    ) -> AsyncIterator[FirecrackerVm]:
        """Start a jailed Firecracker with no VM yet, and destroy it if the body fails."""
        vm.create_empty(spec, STATE, DIRTY)
        system = [] if self._binary.static else [*LIBRARIES]
        jail_spec = JailSpec(
            spec.name,
            spec.directory,
            [_PROGRAM, "--api-sock", _API, "--level", "Error"],
            vm.limits_for(spec, self.overhead_mib),
            read_only=vm.mounts(spec, read_only, writable=False)
            | {f"/vm/{name}": path for name, path in (elsewhere or {}).items()},
            writable=vm.mounts(spec, [*writable, STATE, DIRTY], writable=True),
            # Copied, as Firecracker's own jailer does, so that no two VMMs share a page of code.
            copied={_PROGRAM: self._binary.path},
            scratch=_SOCKETS,
            system=system + (_ARM_CPU if self._arch.name == "aarch64" else []),
            devices=[vm.KVM, Path("/dev/urandom"), *([vm.TUN] if self._network else [])],
            network="tap" if self._network else "none",
        )
        async with jailed.starting(self._jailer, jail_spec) as jail:
            machine = FirecrackerVm(jail)
            await machine.wait_for_api()
            yield machine

    def _boot_requests(self, spec: InstanceSpec) -> list[Request]:
        machine = {"vcpu_count": spec.shape.vcpu, "mem_size_mib": spec.shape.memory_mib}
        args = [
            *vm.kernel_args("ttyS0", f"vsock:{AGENT_PORT}", network=self._network),
            _KERNEL_ARGS[self._arch.name],
        ]
        source = {"kernel_image_path": "/vm/kernel", "initrd_path": "/vm/initrd"}
        return [
            ("/machine-config", machine | {"track_dirty_pages": True}),
            *([_NO_NESTING] if self._arch.name == "x86_64" else []),
            ("/boot-source", source | {"boot_args": " ".join(args)}),
            *map(self._drive, (*vm.root_drives(spec), *spec.extra_drives)),
            *([self._network_card()] if self._network else []),
            ("/vsock", {"guest_cid": 3, "uds_path": _VSOCK}),
            ("/entropy", {"rate_limiter": {"bandwidth": _per_second(MIB)}}),
            ("/actions", {"action_type": "InstanceStart"}),
        ]

    def _network_card(self) -> Request:
        # The gateway enforces the rate. This bounds the packets that never get that far.
        limiter = {
            "bandwidth": _per_second(2 * self._settings.egress_mib_per_second * MIB),
            "ops": _per_second(_PACKETS_PER_SECOND),
        }
        return "/network-interfaces/eth0", {
            "iface_id": "eth0",
            "host_dev_name": netns_helper.TAP,
            "guest_mac": netns_helper.GUEST_MAC,
            "rx_rate_limiter": limiter,
            "tx_rate_limiter": limiter,
        }

    def _drive(self, drive: Drive) -> Request:
        return f"/drives/{drive.name}", {
            "drive_id": drive.name,
            "path_on_host": f"/vm/{drive.name}",
            "is_root_device": False,
            "is_read_only": not drive.writable,
            "cache_type": "Writeback",  # The default ignores the guest's flushes.
            "rate_limiter": {
                "bandwidth": _per_second(self._settings.disk_mib_per_second * MIB),
                "ops": _per_second(self._settings.disk_iops),
            },
        }


def _per_second(size: int) -> dict[str, int]:
    return {"size": size, "refill_time": 1000}
