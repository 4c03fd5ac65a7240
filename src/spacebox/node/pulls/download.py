"""Fetches the manifests, the config and the layers that an organization does not have yet."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakValueDictionary

from spacebox.host import files
from spacebox.images.cache import Cache
from spacebox.images.oci import budget, manifests
from spacebox.images.oci.config import ImageConfig
from spacebox.images.oci.manifests import Manifest, Platform
from spacebox.model.errors import InvalidRequestError, UnavailableError
from spacebox.model.sandbox.spec import MIB
from spacebox.node.pulls.registry import Session
from spacebox.util.tasks import background_task, periodic

_LAYERS_AT_ONCE = 3
_ATTEMPTS = 3
_REPORT_SECONDS = 2

# By path in a cache, so that images which are pulled at once download a common layer once.
_downloading: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()


class _CutShortError(UnavailableError):
    pass


@dataclass
class Download:
    """Each file ends up in `work`, named by the hex digits of its digest."""

    session: Session
    blobs: Cache
    work: Path
    architecture: str
    report: Callable[[str], None]
    _received: dict[str, int] = field(default_factory=dict)

    async def manifest(self, digest: str) -> tuple[str, Manifest]:
        """Return the manifest that `digest` names, or that its index leads to, and its digest."""
        for _ in range(manifests.MAX_INDEX_DEPTH):
            document = manifests.load((await self._fetch("manifests", digest, None)).read_bytes())
            if not (index := manifests.listed(document)):
                return digest, Manifest.parse(document)
            named = [(each.platform, each) for each in index if each.platform]
            usable = manifests.for_architecture(named, self.architecture) if named else index
            digest = usable[0].digest
        raise InvalidRequestError(f"the indexes of {self.session.reference} are nested too deeply")

    async def config(self, manifest: Manifest) -> ImageConfig:
        if manifest.config.size > manifests.MAX_DOCUMENT_BYTES:
            raise InvalidRequestError("the image's configuration is over 4 MiB")
        path = await self._fetch("blobs", manifest.config.digest, manifest.config.size)
        document = manifests.load(path.read_bytes())
        manifests.for_architecture([(Platform.parse(document), None)], self.architecture)
        return ImageConfig.parse(manifests.member(document, "config", dict, {}))

    async def layers(self, manifest: Manifest) -> None:
        sizes = {each.digest: each.size for each in manifest.layers}
        if sum(sizes.values()) > self.blobs.max_file_mib * MIB:
            raise budget.too_large(self.blobs.max_file_mib)
        missing = [each for each in sizes if not await self.blobs.borrow(_hex(each), self.work)]
        total = sum(sizes[each] for each in missing) / MIB
        which = f"{len(missing)} of {len(sizes)} layers"
        self.report(f"pulling {self.session.reference}: {which}, {total:.1f} MiB")
        self._received.clear()

        async def report() -> None:
            self.report(f"pulled {sum(self._received.values()) / MIB:.0f} of {total:.0f} MiB")

        async def fetch_some() -> None:
            while missing:
                digest = missing.pop(0)
                await self._fetch("blobs", digest, sizes[digest])

        async with background_task(periodic(_REPORT_SECONDS, report)):
            try:
                async with asyncio.TaskGroup() as tasks:
                    for _ in range(_LAYERS_AT_ONCE):
                        tasks.create_task(fetch_some())
            except ExceptionGroup as group:
                raise group.exceptions[0] from None

    async def _fetch(self, kind: str, digest: str, size: int | None) -> Path:
        name, attempts_left = _hex(digest), _ATTEMPTS
        async with _downloading.setdefault(self.blobs.directory / name, asyncio.Lock()):
            while not ((self.work / name).exists() or await self.blobs.borrow(name, self.work)):
                try:
                    async with aclosing(self._pieces(kind, digest, size)) as pieces:
                        received = await self.blobs.receive(pieces, self.work)
                except _CutShortError:
                    if not (attempts_left := attempts_left - 1):
                        raise
                    continue
                found = received
                if digest.startswith("sha512:"):
                    found = await asyncio.to_thread(_sha512_of, self.work / received)
                    files.rename(self.work / received, self.work / found)
                if found != name:
                    reference = self.session.reference
                    raise InvalidRequestError(f"a part of {reference} does not match its digest")
        return self.work / name

    async def _pieces(
        self, kind: str, digest: str, size: int | None
    ) -> AsyncGenerator[bytes, None]:
        self._received[digest], most = 0, manifests.MAX_DOCUMENT_BYTES if size is None else size
        async with aclosing(self.session.download(f"{kind}/{digest}", most)) as pieces:
            async for piece in pieces:
                self._received[digest] += len(piece)
                yield piece
        if self._received[digest] < (size or 0):
            raise _CutShortError(f"{self.session.reference.registry} broke off a download")


def _hex(digest: str) -> str:
    return digest.partition(":")[2]


def _sha512_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha512").hexdigest()
