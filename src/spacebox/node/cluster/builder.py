"""This node's builder, with storage behind it."""

import asyncio
import tempfile
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from spacebox.config.paths import Paths
from spacebox.host import files
from spacebox.model.cluster import TEMPLATES, UPLOADS
from spacebox.model.errors import NotFoundError
from spacebox.model.templates.builds import Announcement, BaseConfig, BuildSpec, Release
from spacebox.model.templates.references import ImagePull
from spacebox.node.cluster.storage_cache import StorageCache
from spacebox.node.local import LocalNode

_DESCRIPTION = "release.json"
_RELEASE = TypeAdapter(Release)
_Progress = asyncio.Queue[str | Announcement | None]


@dataclass(frozen=True)
class SharedBuilder:
    paths: Paths
    node: LocalNode
    cache: StorageCache

    async def has_blob(self, owner: str, sha256: str) -> bool:
        return await self.node.builder.has_blob(owner, sha256)

    async def ensure(self, name: str) -> None:
        await self.node.builder.ensure(name)

    async def inspect(self, owner: str, base: str | ImagePull | None) -> BaseConfig:
        async with self.cache.fetched(_as_release(base) if isinstance(base, str) else None):
            return await self.node.builder.inspect(owner, base)

    async def cache_bytes(self, owner: str) -> int:
        return await self.node.builder.cache_bytes(owner)

    async def clear_cache(self, owner: str) -> int:
        return await self.node.builder.clear_cache(owner)

    async def describe(self, key: str) -> Release | None:
        """Describe a release without fetching its image, so that lists stay fast."""
        if (here := await self.node.builder.describe(key)) or not _as_release(key):
            return here
        with suppress(NotFoundError), self._scratch() as scratch:
            folder = Path(scratch, "release")
            await self.cache.transfers.fetch(TEMPLATES + key, folder, only=[_DESCRIPTION])
            return _RELEASE.validate_json((folder / _DESCRIPTION).read_bytes())
        return None

    async def put_blob(self, owner: str, sha256: str | None, data: AsyncIterable[bytes]) -> str:
        digest = await self.node.builder.put_blob(owner, sha256, data)
        with self._scratch() as scratch:
            await self.node.builder.cache_of(owner).borrow(digest, Path(scratch))
            await self.cache.transfers.publish(f"{UPLOADS}{owner}/{digest}", Path(scratch))
        return digest

    async def put_dataset(self, key: str, tar: AsyncIterable[bytes], quota_mib: int | None) -> int:
        with self.cache.pinned(key):
            size = await self.node.builder.put_dataset(key, tar, quota_mib)
            await self.cache.publish(key)
        return size

    async def build(self, spec: BuildSpec) -> AsyncGenerator[str | Announcement | Release, None]:
        progress: _Progress = asyncio.Queue()
        task = asyncio.create_task(self._build(spec, progress))
        task.add_done_callback(lambda _: progress.put_nowait(None))
        try:
            while (text := await progress.get()) is not None:
                yield text
            yield task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def _build(self, spec: BuildSpec, progress: _Progress) -> Release:
        async def announce(digest: str) -> None:
            await progress.put(Announcement(digest))

        await self.node.check_room(spec.build_shape)
        async with AsyncExitStack() as stack:
            for stage in spec.recipe.all_stages:
                if origin := stage.origin.from_template:
                    await stack.enter_async_context(self.cache.fetched(_as_release(origin.base)))
                if snapshot := stage.origin.from_snapshot:
                    await stack.enter_async_context(self.cache.fetched(snapshot.id))
            for digest in spec.recipe.blobs:
                await self._fetch_blob(spec.owner, digest)
            stack.callback(self.node.builder.disown, spec.id)
            release = await self.node.builder.build(spec, progress.put_nowait, announce)
            progress.put_nowait("==> storing the release\n")
            if not (described := self.paths.templates / release.digest / _DESCRIPTION).exists():
                files.write_atomic(described, _RELEASE.dump_json(release))
            await self.cache.publish(release.digest)
        return release

    async def _fetch_blob(self, owner: str, digest: str) -> None:
        if not await (blobs := self.node.builder.cache_of(owner)).has(digest):
            with self._scratch() as scratch:
                folder = Path(scratch, "upload")
                await self.cache.transfers.fetch(f"{UPLOADS}{owner}/{digest}", folder)
                await asyncio.to_thread(blobs.add, folder / digest)

    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        self.paths.builds.mkdir(mode=0o700, exist_ok=True)
        return tempfile.TemporaryDirectory(dir=self.paths.builds)


def _as_release(key: str) -> str | None:
    return key if key.startswith("sha256:") else None
