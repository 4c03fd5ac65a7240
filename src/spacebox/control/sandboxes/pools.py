"""Which warm pools there should be."""

import asyncio
from dataclasses import replace

import attrs

from spacebox.config.settings import Settings
from spacebox.control.accounts.audit import record_for_operator
from spacebox.control.accounts.keys import DEFAULT_ORGANIZATION
from spacebox.control.sandboxes import shapes
from spacebox.control.templates import releases
from spacebox.model.errors import FailedPreconditionError, InvalidRequestError, NotFoundError
from spacebox.model.node import Node
from spacebox.model.records import Pool, TemplateRelease
from spacebox.model.sandbox.spec import PoolSpec, Shape
from spacebox.model.templates.built_in import canonical
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import accounts, pools

DEFAULT = "default"
MAX_POOLS = 100


@attrs.frozen(kw_only=True)
class Pools:
    _database: Database
    _node: Node
    _settings: Settings
    _turn: asyncio.Lock = attrs.field(init=False, factory=asyncio.Lock)

    async def all(self) -> list[tuple[Pool, int]]:
        """Return each pool, and how many instances it has ready."""
        ready = {spec.key: count for spec, count in await self._node.pools()}
        return [
            (pool, ready.get(spec.key, 0) if spec else 0)
            for pool, spec in await self._database.read(self._wanted)
        ]

    async def shape_for(self, template: str, asked: dict[str, int]) -> Shape:
        release = await self._database.read(_release, template)
        default = release.shape if release else self._node.info.built_in_templates.get(template)
        return shapes.resolve_shape(asked, self._settings, default)

    async def put(self, pool: Pool) -> Pool:
        """Store a pool. It replaces any of the same template and shape, and takes its id."""
        name, wanted = pool.spec.template, pool.content_hash
        if await self._database.read(self._is_built_in, name):
            release = await self._node.builder.describe(name)
            exists = wanted in (None, release and release.digest)
            pool = replace(pool, spec=replace(pool.spec, template=canonical(name)))
        elif await self._database.read(_release, name):
            exists = await self._database.read(self._for_node, pool) is not None
        else:
            raise InvalidRequestError("there is no such template", field="template_name")
        if not exists:
            raise FailedPreconditionError("the template has no such release", field="content_hash")

        def store(tx: Transaction) -> Pool:
            stored = pools.list_all(tx)
            same = next((each for each in stored if each.spec.key == pool.spec.key), pool)
            if same is pool and len(stored) >= MAX_POOLS:
                raise FailedPreconditionError(f"there are {MAX_POOLS} pools already")
            pools.put(tx, kept := replace(pool, id=same.id))
            terms = {"least": kept.spec.least, "most": kept.spec.most, "enabled": kept.enabled}
            record_for_operator(tx, "pool.put", kept.id, template=name, **terms)
            return kept

        kept = await self._database.write(store)
        await self.apply()
        return kept

    async def delete(self, pool_id: str) -> None:
        if pool_id == DEFAULT:
            raise FailedPreconditionError("this pool comes from the setting warm_pool_size")

        def erase(tx: Transaction) -> None:
            if not pools.delete(tx, pool_id):
                raise NotFoundError("there is no such pool", resource="pool")
            record_for_operator(tx, "pool.delete", pool_id)

        await self._database.write(erase)
        await self.apply()

    async def apply(self) -> None:
        async with self._turn:
            await self._node.set_pools(await self.wanted())

    async def wanted(self) -> list[PoolSpec]:
        found = await self._database.read(self._wanted)
        return list({spec.key: spec for pool, spec in found if spec and pool.enabled}.values())

    def _wanted(self, tx: Transaction) -> list[tuple[Pool, PoolSpec | None]]:
        stored, size = pools.list_all(tx), self._settings.warm_pool_size
        default = PoolSpec("seed", self._settings.default_shape, size, size)
        if size and not any(pool.spec.key == default.key for pool in stored):
            stored.append(Pool(DEFAULT, default))
        return [(pool, self._for_node(tx, pool)) for pool in stored]

    def _is_built_in(self, tx: Transaction, name: str) -> bool:
        return name in self._node.info.built_in_templates and not _release(tx, name)

    def _for_node(self, tx: Transaction, pool: Pool) -> PoolSpec | None:
        """A node knows a release by its digest. None if it has been deleted."""
        if self._is_built_in(tx, name := pool.spec.template):
            return pool.spec
        release = _release(tx, f"{name}@{pool.content_hash}" if pool.content_hash else name)
        return replace(pool.spec, template=release.digest) if release else None


def _release(tx: Transaction, reference: str) -> TemplateRelease | None:
    operator = accounts.organization_id(tx, DEFAULT_ORGANIZATION)
    found = releases.find(tx, operator or "", reference)
    return found[1] if found else None
