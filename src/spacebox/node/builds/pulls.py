"""Fetches an image from a registry, and makes a template's squashfs of it."""

import asyncio
import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from spacebox.config.settings import Settings
from spacebox.host import files
from spacebox.host.isolation import oneshot_jail
from spacebox.images.oci import budget, manifests
from spacebox.images.oci.config import ImageConfig
from spacebox.images.oci.convert import Converter
from spacebox.images.oci.manifests import Manifest
from spacebox.model.errors import InvalidRequestError, UnavailableError
from spacebox.model.sandbox.spec import MIB
from spacebox.model.templates.references import ImageReference
from spacebox.node.builds import pull_failures
from spacebox.node.builds.skopeo import Login, Skopeo
from spacebox.node.network.manager import Network
from spacebox.util.tasks import uninterrupted

_MANIFEST_SECONDS = 120
_STALL_SECONDS = 300
_WATCH_SECONDS = 0.05
_LOG_SECONDS = 10
# For the manifest, and skopeo's note of its own version.
_EXTRA_BYTES = 4096


class Puller:
    """`roots` is the PEM of what a registry's certificate must lead to."""

    def __init__(
        self, converter: Converter, network: Network, settings: Settings, roots: str
    ) -> None:
        self._converter = converter
        self._skopeo = Skopeo(converter.jailer, network, settings, roots)
        self._architecture = converter.arch.debian
        self._max_mib = settings.max_image_mib

    async def resolve(self, reference: ImageReference, login: Login | None, work: Path) -> str:
        """Return the image's digest. The registry is always asked, which proves a right to it."""
        return _digest_of(await self._manifest(reference, reference.digest, login, work))

    async def pull(
        self,
        reference: ImageReference,
        digest: str,
        login: Login | None,
        work: Path,
        target: Path,
        log: Callable[[str], None],
    ) -> ImageConfig:
        digest, text = await self._for_this_host(reference, digest, login, work)
        manifest = Manifest.parse(manifests.load(text))
        sizes = [len(text) + _EXTRA_BYTES, *(b.size for b in (manifest.config, *manifest.layers))]
        if sum(sizes) > self._max_mib * MIB:
            raise budget.too_large(self._max_mib)
        log(f"pulling {reference}: {len(manifest.layers)} layers, {sum(sizes) / MIB:.1f} MiB")
        _, download = oneshot_jail.new_name_and_directory(work, "download")
        download.mkdir(mode=0o700)
        try:
            watch = partial(_watch, reference, download, sum(sizes), log)
            await self._skopeo.copy(reference, digest, login, work, download, max(sizes), watch)
            log("unpacking the layers")
            return await self._converter.from_download(download, digest, work, target)
        finally:
            await uninterrupted(asyncio.to_thread(files.remove_tree, download))

    async def _for_this_host(
        self, reference: ImageReference, digest: str, login: Login | None, work: Path
    ) -> tuple[str, bytes]:
        """The digest and text of the manifest that `digest` names, or that its index leads to."""
        for _ in range(manifests.MAX_INDEX_DEPTH):
            text = await self._manifest(reference, digest, login, work)
            if not (index := manifests.listed(manifests.load(text))):
                return digest, text
            named = [(each.platform, each) for each in index if each.platform]
            usable = manifests.for_architecture(named, self._architecture) if named else index
            digest = usable[0].digest
        raise InvalidRequestError(f"the indexes of {reference} are nested too deeply")

    async def _manifest(
        self, reference: ImageReference, digest: str | None, login: Login | None, work: Path
    ) -> bytes:
        try:
            async with asyncio.timeout(_MANIFEST_SECONDS):
                text = await self._skopeo.manifest(reference, digest, login, work)
        except TimeoutError:
            raise _stalled(reference, _MANIFEST_SECONDS) from None
        if digest and digest != _digest_of(text):
            raise InvalidRequestError(f"{reference.registry} sent a manifest that is not {digest}")
        return text


async def _watch(
    reference: ImageReference, download: Path, declared: int, log: Callable[[str], None]
) -> NoReturn:
    """The kernel limits each file to the largest that is declared, and this limits their sum."""
    before, changed = 0, time.monotonic()
    logged = changed
    while True:
        await asyncio.sleep(_WATCH_SECONDS)
        size, now = await asyncio.to_thread(_size_of, download), time.monotonic()
        if size > declared:
            raise pull_failures.oversent(reference)
        if size != before:
            before, changed = size, now
        elif now - changed > _STALL_SECONDS:
            raise _stalled(reference, _STALL_SECONDS)
        if now - logged > _LOG_SECONDS:
            logged = now
            log(f"pulled {size // MIB} of {declared // MIB} MiB")


def _size_of(directory: Path) -> int:
    sizes = {}  # By inode, since a file that is being renamed may be listed twice.
    with suppress(FileNotFoundError), os.scandir(directory) as found:
        for each in found:
            with suppress(FileNotFoundError):
                sizes[each.inode()] = each.stat(follow_symlinks=False).st_size
    return sum(sizes.values())


def _stalled(reference: ImageReference, seconds: int) -> UnavailableError:
    return UnavailableError(f"{reference.registry} gave no answer for {seconds} s; try again")


def _digest_of(manifest: bytes) -> str:
    return f"sha256:{hashlib.sha256(manifest).hexdigest()}"
