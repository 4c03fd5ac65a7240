"""Which warm pools there should be."""

import asyncio
from dataclasses import dataclass, field, replace

from spacebox.model.errors import FailedPreconditionError, InvalidRequestError, NotFoundError
from spacebox.model.node import Node
from spacebox.model.records import Pool
from spacebox.model.settings import Settings
from spacebox.model.values import PoolSpec
from spacebox.store import pools
from spacebox.store.database import Database, Transaction

DEFAULT = "default"
MAX_POOLS = 100


@dataclass(frozen=True)
class Pools:
    database: Database
    node: Node
    settings: Settings
    _turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def all(self) -> list[tuple[Pool, int]]:
        """Each with the number of its VMs that are ready."""
        ready = {spec.key: count for spec, count in await self.node.pools()}
        return [(pool, ready.get(pool.spec.key, 0)) for pool in await self._wanted()]

    async def put(self, pool: Pool, content_hash: str | None) -> Pool:
        """It takes the place of any pool of the same template and shape, and that one's id."""
        template = next(
            (t for t in await self.node.templates() if t.name == pool.spec.template), None
        )
        if template is None:
            raise InvalidRequestError("there is no such template", field="template_name")
        if content_hash not in (None, template.digest):
            raise FailedPreconditionError("the template has no such release", field="content_hash")

        def store(tx: Transaction) -> Pool:
            stored = pools.everything(tx)
            same = next((each for each in stored if each.spec.key == pool.spec.key), pool)
            if same is pool and len(stored) >= MAX_POOLS:
                raise FailedPreconditionError(f"there are {MAX_POOLS} pools already")
            pools.put(tx, kept := replace(pool, id=same.id))
            return kept

        kept = await self.database.write(store)
        await self.apply()
        return kept

    async def delete(self, pool_id: str) -> None:
        if pool_id == DEFAULT:
            raise FailedPreconditionError("this pool comes from the setting warm_pool_size")
        if not await self.database.write(pools.delete, pool_id):
            raise NotFoundError("there is no such pool", resource="pool")
        await self.apply()

    async def apply(self) -> None:
        async with self._turn:
            await self.node.set_pools([pool.spec for pool in await self._wanted() if pool.enabled])

    async def _wanted(self) -> list[Pool]:
        stored, size = await self.database.read(pools.everything), self.settings.warm_pool_size
        default = PoolSpec("seed", self.settings.default_shape, size, size)
        replaced = any(pool.spec.key == default.key for pool in stored)
        return stored + ([Pool(DEFAULT, default)] if size and not replaced else [])
