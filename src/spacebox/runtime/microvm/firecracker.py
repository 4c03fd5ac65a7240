"""Firecracker, on KVM."""

import asyncio
import os
import re
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from spacebox.config.settings import Settings
from spacebox.host import files, sockets
from spacebox.host.arch import Arch
from spacebox.host.disk import space
from spacebox.host.isolation import netns_helper
from spacebox.host.isolation.jail import LIBRARIES, Jail, Jailer, JailSpec
from spacebox.model.sandbox.spec import MIB, Accelerator, Shape
from spacebox.runtime.base import (
    DEVICES,
    DIRTY,
    DISK,
    MEMORY,
    MERGED,
    PAGES,
    STATE,
    VmError,
    VmSpec,
    boot_files,
)
from spacebox.runtime.microvm import launch, pages
from spacebox.runtime.microvm.firecracker_api import API_SECONDS, FirecrackerApi, dial_guest
from spacebox.runtime.microvm.firecracker_binary import Binary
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


@dataclass(frozen=True)
class FirecrackerMachine:
    jail: Jail

    # Its block device reports every error to the guest, and has no setting for that.
    stops_when_full = False

    @property
    def api(self) -> FirecrackerApi:
        return FirecrackerApi(partial(self._open, _API))

    async def connect(self) -> socket.socket:
        # After a snapshot the guest resets its vsock connections, which can take a new one with it,
        # silently. So the first is one that we throw away.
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
        raise VmError("Firecracker has no running VM")

    async def is_out_of_room(self) -> bool:
        return False

    async def save_base(self) -> None:
        # The first difference since boot is all the memory that was touched. It loads as it is,
        # and unlike a full snapshot it is sparse.
        paths = {"snapshot_path": f"/vm/{DEVICES}", "mem_file_path": f"/vm/{MEMORY}"}
        await self.pause()
        with space.reserved(self.jail.directory / MEMORY, self._touched_bytes(), "a base snapshot"):
            await self.api.call("PUT", "/snapshot/create", {"snapshot_type": "Diff", **paths})

    async def capture(self, memory_bytes: int) -> pages.Changes:
        # It tells dirty pages from clean ones by holes, which some filesystems blur.
        exact = await asyncio.to_thread(files.keeps_exact_holes, self.jail.directory, pages.PAGE)
        paths = {"snapshot_path": f"/vm/{STATE}", "mem_file_path": f"/vm/{DIRTY}"}
        dirty = self.jail.directory / DIRTY
        size = min(self._touched_bytes(), memory_bytes) if exact else memory_bytes
        # DIRTY stays until the VM ends, so it is written only if the packed pages fit too.
        space.check(dirty, 2 * size, "the sandbox's memory")
        with space.reserved(dirty, size, "the sandbox's memory"):
            await self.api.call(
                "PUT", "/snapshot/create", {"snapshot_type": "Diff" if exact else "Full", **paths}
            )
        with dirty.open("rb") as file:
            if os.fstat(file.fileno()).st_size != memory_bytes:
                raise VmError("Firecracker saved memory of the wrong size")
            ranges = list(files.extents(file.fileno())) if exact else [(0, memory_bytes)]
        return pages.Changes(dirty, 0, ranges)

    def _touched_bytes(self) -> int:
        """A page that the guest has written to is the VMM's own, in memory or swapped out."""
        with suppress(FileNotFoundError, ProcessLookupError):
            if program := self.jail.program:
                status = Path(f"/proc/{program.pid}/status").read_text()
                return 1024 * sum(map(int, re.findall(r"(?:RssAnon|VmSwap):\s*(\d+)", status)))
        raise VmError("Firecracker has ended")

    async def wait_for_api(self) -> None:
        async def poll() -> None:
            while True:
                with suppress(OSError):
                    (await self._open(_API)).close()
                    return
                await asyncio.sleep(0.002)

        async def ended() -> None:
            await self.jail.wait()
            raise VmError("Firecracker ended as it started")

        try:
            await with_timeout(first_completed(poll(), ended()), API_SECONDS)
        except TimeoutError:
            raise VmError("Firecracker did not come up") from None

    async def _open(self, path: str) -> socket.socket:
        return await sockets.connect(self.jail.reach(path))


class Firecracker:
    name = NAME
    accelerator: Accelerator = "kvm"
    overhead_mib = 64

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
        requests = repr(self._boot_requests(Shape(0, 0, 0)))
        return [self._binary.version, self._binary.digest, launch.host_cpu(), requests]

    @property
    def compatibility(self) -> dict[str, str]:
        version = self._binary.version.rpartition(".")[0]
        return launch.compatibility(NAME, version, self.accelerator, network=self._network)

    async def boot(self, vm: VmSpec, *, for_base: bool = False) -> FirecrackerMachine:
        outputs = [MEMORY, DEVICES] if for_base else []
        for name in outputs:
            (vm.directory / name).touch()
        async with self.launch(vm, boot_files(vm.directory), [DISK, *outputs]) as machine:
            for path, body in self._boot_requests(vm.shape, vm.datasets):
                await machine.api.call("PUT", path, body)
            return machine

    async def restore(self, vm: VmSpec) -> FirecrackerMachine:
        read_only = ["tools", "template", *vm.datasets, MEMORY, DEVICES]
        async with self.launch(vm, read_only, [DISK]) as machine:
            await machine.api.call("PUT", "/snapshot/load", _LOAD | {"resume_vm": True})
            return machine

    async def load(self, vm: VmSpec, saved: Path) -> FirecrackerMachine:
        try:
            return await self._load(vm, saved)
        except BaseException:
            for name in (MERGED, DIRTY):
                (vm.directory / name).unlink(missing_ok=True)
            raise

    async def _load(self, vm: VmSpec, saved: Path) -> FirecrackerMachine:
        sources = {DEVICES: saved / DEVICES, MEMORY: vm.directory / MEMORY}
        if (saved / PAGES).stat().st_size:
            # It reads the guest's memory as it loads, so that must be whole beforehand.
            sources[MEMORY] = merged = vm.directory / MERGED
            merged.unlink(missing_ok=True)
            await asyncio.to_thread(files.copy_sparse, vm.directory / MEMORY, merged)
            await asyncio.to_thread(pages.merge, saved / PAGES, merged)
            merged.chmod(0o444)
        async with self.launch(vm, ["tools", "template", *vm.datasets], [DISK], sources) as machine:
            # Each capture adds to DIRTY, which must cover all that differs from MEMORY.
            os.truncate(vm.directory / DIRTY, vm.shape.memory_mib * MIB)
            await asyncio.to_thread(pages.merge, saved / PAGES, vm.directory / DIRTY)
            await machine.api.call("PUT", "/snapshot/load", _LOAD | {"resume_vm": False})
            return machine

    def trim(self) -> None:
        """Nothing is cached."""

    def close(self) -> None:
        """Nothing is cached."""

    @asynccontextmanager
    async def launch(
        self,
        vm: VmSpec,
        read_only: Sequence[str],
        writable: Sequence[str],
        elsewhere: Mapping[str, Path] | None = None,
    ) -> AsyncIterator[FirecrackerMachine]:
        """A jailed Firecracker with no VM yet, which is destroyed if the body fails."""
        launch.start_empty(vm, STATE, DIRTY)
        system = [] if self._binary.static else [*LIBRARIES]
        spec = JailSpec(
            vm.name,
            vm.directory,
            [_PROGRAM, "--api-sock", _API, "--level", "Error"],
            launch.limits_for(vm.shape, self.overhead_mib),
            read_only=launch.in_jail(vm, read_only)
            | {f"/vm/{name}": path for name, path in (elsewhere or {}).items()},
            writable=launch.in_jail(vm, [*writable, STATE, DIRTY]),
            # As its own jailer does, so that no two VMMs share a page of code.
            copied={_PROGRAM: self._binary.path},
            scratch=_SOCKETS,
            system=system + (_ARM_CPU if self._arch.name == "aarch64" else []),
            devices=[launch.KVM, Path("/dev/urandom"), *([launch.TUN] if self._network else [])],
            network="tap" if self._network else "none",
        )
        async with launch.launching(self._jailer, spec) as jail:
            machine = FirecrackerMachine(jail)
            await machine.wait_for_api()
            yield machine

    def _boot_requests(self, shape: Shape, datasets: Sequence[str] = ()) -> list[Request]:
        machine = {"vcpu_count": shape.vcpu, "mem_size_mib": shape.memory_mib}
        args = [
            *launch.kernel_args("ttyS0", f"vsock:{AGENT_PORT}", network=self._network),
            self._arch.firecracker_kernel_args,
        ]
        source = {"kernel_image_path": "/vm/kernel", "initrd_path": "/vm/initrd"}
        return [
            ("/machine-config", machine | {"track_dirty_pages": True}),
            *([_NO_NESTING] if self._arch.name == "x86_64" else []),
            ("/boot-source", source | {"boot_args": " ".join(args)}),
            # The guest finds them in this order.
            *map(self._drive, ("tools", "template", DISK, *datasets)),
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

    def _drive(self, name: str) -> Request:
        return f"/drives/{name}", {
            "drive_id": name,
            "path_on_host": f"/vm/{name}",
            "is_root_device": False,
            "is_read_only": name != DISK,
            "cache_type": "Writeback",  # The default ignores the guest's flushes.
            "rate_limiter": {
                "bandwidth": _per_second(self._settings.disk_mib_per_second * MIB),
                "ops": _per_second(self._settings.disk_iops),
            },
        }


def _per_second(size: int) -> dict[str, int]:
    return {"size": size, "refill_time": 1000}
