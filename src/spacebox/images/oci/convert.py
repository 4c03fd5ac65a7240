"""Makes a template's squashfs in three jails joined by pipes: sqfs2tar | flattener | mksquashfs."""

import asyncio
import fcntl
import json
import os
import socket
import struct
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, Any

from spacebox.config.settings import Settings
from spacebox.host import programs
from spacebox.host.arch import Arch
from spacebox.host.isolation import oneshot_jail, python_jail
from spacebox.host.isolation.cgroups import JailLimits
from spacebox.host.isolation.jail import LIBRARIES, Jailer, JailSpec
from spacebox.host.isolation.oneshot_jail import JailResult, OneshotJail
from spacebox.images.oci import budget, flattener, manifests
from spacebox.images.oci.config import ImageConfig
from spacebox.images.oci.flattener import Job
from spacebox.model.errors import (
    CapacityError,
    FailedPreconditionError,
    HostError,
    InvalidRequestError,
    QuotaExceededError,
)
from spacebox.model.sandbox.spec import MIB
from spacebox.util.tasks import uninterrupted

_CPUS = 2
_MEMORY_BYTES, _MEMORY_BYTES_PER_ENTRY = 512 * MIB, 1536
_MAX_NAME_BYTES = 256
# These make the same tar give the same bytes. tar2sqfs does that by default, but version 1.2 writes
# lz4 blocks that grow, which unsquashfs refuses.
_MKSQUASHFS_OPTIONS = (
    *("-tar", "-comp", "lz4", "-noappend", "-no-progress", "-quiet", "-exit-on-error"),
    *("-processors", str(_CPUS), "-mem", "128M"),
    *("-mkfs-time", "0", "-root-mode", "755", "-root-uid", "0", "-root-gid", "0"),
    # The search for duplicates compares all files of one size, and before 4.7 it has a race.
    "-no-duplicates",
    "-noI",  # `_clear_root_time` needs uncompressed inodes.
)
# The superblock's fields that locate the root inode: its offset, its block and the inode table.
_SUPERBLOCK = struct.Struct("<32xHI26xQ")
_BLOCK_HEADER_BYTES, _BLOCK_BYTES = 2, 8192
_TIME_BYTES = range(8, 12)


@dataclass(frozen=True)
class Converter:
    """Converts images. Each method leaves `target` either complete and read-only, or absent."""

    jailer: Jailer
    arch: Arch
    settings: Settings
    # The organization's storage quota, which limits the image's unpacked size.
    quota_mib: int | None = None

    async def flatten(
        self, base: Path | None, layers: Sequence[Path], work: Path, target: Path
    ) -> None:
        budget.check_layer_count(len(layers))
        inputs = {str(number): layer for number, layer in enumerate(layers)}
        await self._convert(self._job("layers", layers=len(layers)), base, inputs, work, target)

    async def from_plain_tar(self, tar: Path, work: Path, target: Path) -> None:
        job = self._job("layers", layers=1, whiteouts=False)
        await self._convert(job, None, {"0": tar}, work, target)

    async def from_archive(self, archive: Path, work: Path, target: Path) -> ImageConfig:
        inputs = {flattener.ARCHIVE: archive}
        return await self._convert(self._job("archive"), None, inputs, work, target)

    async def from_download(
        self, directory: Path, digest: str, work: Path, target: Path
    ) -> ImageConfig:
        """`directory` has the manifest with this digest, and all that it lists."""
        with os.scandir(directory) as found:
            inputs = {e.name: Path(e) for e in found if e.is_file(follow_symlinks=False)}
        job = self._job("download", digest=digest)
        return await self._convert(job, None, inputs, work, target)

    def _job(self, source: Any, **more: Any) -> Job:
        max_mib = min(self.settings.max_image_mib, self.quota_mib or self.settings.max_image_mib)
        max_entries = self.settings.max_image_entries
        return Job(source, self.arch.debian, max_mib, max_entries, **more)

    async def _convert(
        self, job: Job, base: Path | None, inputs: Mapping[str, Path], work: Path, target: Path
    ) -> ImageConfig:
        for name in ("mksquashfs", "sqfs2tar") if base else ("mksquashfs",):
            if programs.find(name) is None:
                raise FailedPreconditionError(f"{name} is not installed; run `spacebox setup`")
        target.unlink(missing_ok=True)
        target.touch(0o600)
        try:
            config = await self._run_jails(job, base, inputs, work, target)
            if os.geteuid() == 0:
                os.chown(target, 0, os.getegid())
            _clear_root_time(target)
            target.chmod(0o444)
        except BaseException as error:
            await uninterrupted(asyncio.to_thread(target.unlink, missing_ok=True))
            limit = error.details.get("limit") if isinstance(error, InvalidRequestError) else None
            quota = job.max_mib
            if limit == "max_image_mib" and quota < self.settings.max_image_mib:
                message = (
                    f"unpacked, it is larger than the organization's quota `storage_mib`, {quota}"
                )
                raise QuotaExceededError(message, quota="storage_mib", limit=str(quota)) from None
            raise
        return config

    async def _run_jails(
        self, job: Job, base: Path | None, inputs: Mapping[str, Path], work: Path, target: Path
    ) -> ImageConfig:
        async with AsyncExitStack() as stack:
            # Our copies of the jails' descriptors. Once closed, each jail can see its peer exit.
            jail_ends = stack.enter_context(ExitStack())
            report = stack.enter_context(oneshot_jail.anonymous_file(work))
            spool = jail_ends.enter_context(oneshot_jail.anonymous_file(work))
            our_socket, jail_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
            stack.enter_context(our_socket)
            jail_ends.enter_context(jail_socket)
            (base_out, base_in), (tar_out, tar_in) = _pipe(jail_ends), _pipe(jail_ends)

            fds = {0: base_out, 1: tar_in, flattener.FILES_FD: jail_socket.fileno()}
            fds |= {flattener.SPOOL_FD: spool.fileno(), flattener.REPORT_FD: report.fileno()}
            packer = self._tool(work, "mksquashfs", "-", "/image", *_MKSQUASHFS_OPTIONS)
            specs = {
                "flattener": replace(self._flattener(work, job), fds=fds),
                "mksquashfs": replace(
                    packer, writable={"/image": target}, fds={0: tar_out}, map_to_root=True
                ),
            }
            if base:
                unpacker = self._tool(work, "sqfs2tar", "/image")
                specs["sqfs2tar"] = replace(unpacker, read_only={"/image": base}, fds={1: base_in})
            started: dict[str, OneshotJail] = {}
            for name, spec in specs.items():
                started[name] = await stack.enter_async_context(
                    oneshot_jail.running(self.jailer, spec)
                )
            jail_ends.close()

            await _serve_files(our_socket, inputs)
            our_socket.close()
            results = {name: await jail.result() for name, jail in started.items()}
            return _read_result(report, results)

    @property
    def _limits(self) -> JailLimits:
        entries = self.settings.max_image_entries
        # The spool may hold an archive as well as its layers' files, and a squashfs has tables.
        file_bytes = (2 * self.settings.max_image_mib + 32) * MIB + 512 * entries
        return JailLimits(
            _CPUS, _MEMORY_BYTES + _MEMORY_BYTES_PER_ENTRY * entries, 32, file_bytes, 64
        )

    def _flattener(self, work: Path, job: Job) -> JailSpec:
        place = oneshot_jail.new_name_and_directory(work, "flattener")
        python = python_jail.jail_spec(*place, flattener.__name__, self._limits, ["zstandard"])
        return replace(python, contents={flattener.JOB: json.dumps(asdict(job)).encode()})

    def _tool(self, work: Path, name: str, *arguments: str) -> JailSpec:
        return JailSpec(
            *oneshot_jail.new_name_and_directory(work, name),
            [f"/{name}", *arguments],
            self._limits,
            copied={f"/{name}": Path(programs.require(name))},
            system=LIBRARIES,
        )


def _pipe(stack: ExitStack) -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        stack.callback(os.close, end)
    with suppress(OSError):
        fcntl.fcntl(ends[0], fcntl.F_SETPIPE_SZ, MIB)
    return ends


def _read_result(report: IO[bytes], results: Mapping[str, JailResult]) -> ImageConfig:
    """Return the image's config, or raise. The report is as untrusted as the image itself."""
    written = os.pread(report.fileno(), manifests.MAX_DOCUMENT_BYTES, 0)
    parsed = manifests.load(written) if results["flattener"].status == 0 else {}
    # An unreadable base is the host's fault, though the flattener only sees a short tar.
    base = results.get("sqfs2tar")
    if base and base.status == 1 and "Broken pipe" not in base.output:
        raise HostError(f"the image beneath could not be read by sqfs2tar: {base.output}")
    if error := manifests.member(parsed, "refusal", dict, {}):
        message = oneshot_jail.one_line(manifests.member(error, "message", str)[:2000])
        limit = manifests.member(error, "limit", str, "")[:32]
        raise InvalidRequestError(message, **({"limit": limit} if limit else {}))
    for name, result in results.items():
        if result.status == oneshot_jail.KILLED:
            raise InvalidRequestError(
                "the image needs more memory to convert than max_image_entries allows for"
            )
        if result.status != 0 and "No space left on device" in result.output:
            raise CapacityError("the host's disk filled up while the image was being converted")
        if result.status != 0:
            raise HostError(f"converting the image failed in {name}: {result.output}")
    return ImageConfig.parse(manifests.member(parsed, "config", dict))


async def _serve_files(jail_socket: socket.socket, inputs: Mapping[str, Path]) -> None:
    """Pass the jail a descriptor for each file that it names, so it needs no access to them."""
    loop = asyncio.get_running_loop()
    jail_socket.setblocking(False)
    with suppress(ConnectionError, BlockingIOError):
        while name := await loop.sock_recv(jail_socket, _MAX_NAME_BYTES):
            if path := inputs.get(name.decode(errors="replace")):
                with path.open("rb") as file:
                    socket.send_fds(jail_socket, [b"+"], [file.fileno()])
            else:
                jail_socket.send(b"-")


def _clear_root_time(image: Path) -> None:
    """Zero the root's mtime. With -tar, mksquashfs 4.5 ignores -root-time."""
    with image.open("r+b", buffering=0) as file:
        superblock = file.read(_SUPERBLOCK.size).ljust(_SUPERBLOCK.size, b"\xff")
        offset, block, table = _SUPERBLOCK.unpack(superblock)
        for byte in _TIME_BYTES:
            headers = 1 + (offset + byte) // _BLOCK_BYTES  # An inode can span two blocks.
            position = table + block + offset + byte + headers * _BLOCK_HEADER_BYTES
            if position >= os.fstat(file.fileno()).st_size:
                raise HostError("mksquashfs wrote no sound image")
            os.pwrite(file.fileno(), b"\0", position)
