"""Builds for a cluster. Releases and uploads are in storage, so any node can stand in."""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterable, Callable, Collection
from contextlib import aclosing

from spacebox.blobs.catalog import Catalog
from spacebox.control.cluster.node_clients import NodeClients
from spacebox.model.cluster import TEMPLATES, UPLOADS, GuestStreams
from spacebox.model.errors import CapacityError, OutageError
from spacebox.model.node import ImageStore
from spacebox.model.templates.builds import Announce, BaseConfig, BuildSpec, Release
from spacebox.model.templates.references import ImagePull
from spacebox.rpc.client import Peer
from spacebox.rpc.services import IMAGES, STREAMS

# A client that is told we have an upload must have time to use it before it is collected.
_UPLOAD_FRESH_SECONDS = 24 * 3600
_UPLOAD_KEPT_SECONDS = 3 * 24 * 3600


class ClusterBuilder:
    def __init__(
        self, clients: NodeClients, catalog: Catalog, is_leading: Callable[[], bool]
    ) -> None:
        self._clients = clients
        self._catalog = catalog
        self._is_leading = is_leading
        self._collecting = asyncio.Lock()
        # By build, the releases that the database may not know of yet.
        self._made: dict[str, str] = {}
        # By owner and name. An upload is named by its content, so its size never changes.
        self._upload_sizes: dict[str, dict[str, int]] = {}

    async def has_blob(self, owner: str, sha256: str) -> bool:
        name = f"{UPLOADS}{owner}/{sha256}"
        published = (await self._catalog.names(name)).get(name, 0)
        return published > time.time() - _UPLOAD_FRESH_SECONDS

    async def put_blob(self, owner: str, sha256: str | None, data: AsyncIterable[bytes]) -> str:
        return await (await self._image_store(owner)).put_blob(owner, sha256, data)

    async def put_dataset(self, key: str, tar: AsyncIterable[bytes], quota_mib: int | None) -> int:
        return await (await self._image_store(key)).put_dataset(key, tar, quota_mib)

    async def ensure(self, name: str) -> None:
        """Each node builds its own, so any that is left out builds it at its first create."""
        await self._clients.ask_all(lambda peer: peer.stub(IMAGES).ensure(name))

    async def describe(self, key: str) -> Release | None:
        return await (await self._image_store(key)).describe(key)

    async def inspect(self, owner: str, base: str | ImagePull | None) -> BaseConfig:
        return await (await self._image_store(owner)).inspect(owner, base)

    async def clear_cache(self, owner: str) -> int:
        for name in await self._catalog.names(f"{UPLOADS}{owner}/"):
            await self._catalog.delete(name)
        return sum(await self._clients.ask_all(lambda peer: peer.stub(IMAGES).clear_cache(owner)))

    async def cache_bytes(self, owner: str) -> int:
        """A blob is in storage and as a rule on a node too, so the larger of the two counts."""
        known = self._upload_sizes.get(owner, {})
        self._upload_sizes[owner] = sizes = {
            name: known.get(name) or await self._catalog.size(name)
            for name in await self._catalog.names(f"{UPLOADS}{owner}/")
        }
        on_nodes = await self._clients.ask_all(lambda peer: peer.stub(IMAGES).cache_bytes(owner))
        return max(sum(sizes.values()), int(sum(on_nodes)))

    async def build(
        self, spec: BuildSpec, log: Callable[[str], None], announce: Announce
    ) -> Release:
        streams: GuestStreams = (await self._peer_for(spec.owner)).stub(STREAMS)
        async with aclosing(streams.build(spec)) as progress:
            while not isinstance(item := await anext(progress), Release):
                if isinstance(item, str):
                    log(item)
                else:
                    await announce(item.coming_digest)
        async with self._collecting:
            self._made[spec.id] = item.digest
            if not await self._catalog.exists(TEMPLATES + item.digest):
                raise OutageError("the release was collected just as it was built again")
        return item

    async def delete(self, keys: Collection[str], builds: Collection[str]) -> list[str]:
        """Delete releases. Only the leader builds, so only it knows what is safe to delete."""
        self._made = {build: made for build, made in self._made.items() if build in builds}
        deleted = []
        async with self._collecting:
            for key in keys:
                if key not in self._made.values() and self._is_leading():
                    await self._catalog.delete(TEMPLATES + key)
                    deleted.append(key)
        return deleted

    async def collect_uploads(self) -> None:
        for name, published in (await self._catalog.names(UPLOADS)).items():
            if published < time.time() - _UPLOAD_KEPT_SECONDS:
                await self._catalog.delete(name)

    async def _image_store(self, key: str) -> ImageStore:
        image_store: ImageStore = (await self._peer_for(key)).stub(IMAGES)
        return image_store

    async def _peer_for(self, key: str) -> Peer:
        """Choose an owner's build node. It stays the same, since it has the cached steps."""
        if not (ready := await self._clients.ready()):
            raise CapacityError("no node is ready", resource="node")
        chosen = min(
            ready,
            key=lambda node: (
                bool(node.drain or node.crowded),
                hashlib.sha256(f"{key} {node.id}".encode()).digest(),
            ),
        )
        return self._clients.peer(chosen)
