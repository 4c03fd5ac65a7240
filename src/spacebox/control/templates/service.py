"""An organization's templates, their tags, and the collection of what was deleted."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

import attrs

from spacebox.control.accounts.audit import policy_summary
from spacebox.control.accounts.storage_meter import StorageMeter
from spacebox.control.network.policies import Policies
from spacebox.control.sandboxes.pools import Pools
from spacebox.control.templates import releases
from spacebox.model.errors import ConflictError, FailedPreconditionError, SpaceboxError
from spacebox.model.ids import new_id
from spacebox.model.network.policy import NetworkPolicy
from spacebox.model.node import Node
from spacebox.model.records import Template, TemplateRelease
from spacebox.model.sandbox.lifetime import IdlePolicy
from spacebox.model.templates import built_in
from spacebox.model.templates.builds import LATEST, Release, TemplateReference
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import audit, builds, deletions, templates

T = TypeVar("T")

MAX_TEMPLATES = 1000
MAX_TAGS = 1000


@dataclass(frozen=True)
class Listing:
    template: Template
    # The newest first, as the database and the node know each.
    releases: list[tuple[TemplateRelease, Release]]


@attrs.frozen(kw_only=True)
class Templates:
    _database: Database
    _node: Node
    _policies: Policies
    _pools: Pools
    _meter: StorageMeter
    _collecting: asyncio.Lock = attrs.field(init=False, factory=asyncio.Lock)

    async def is_built_in(self, organization_id: str, name: str) -> bool:
        ours = self._node.info.built_in_templates
        if name not in built_in.REPLACEABLE:
            return name in ours
        return await self._database.read(releases.is_built_in, organization_id, name, ours)

    async def ensure_built_in(self, name: str) -> None:
        """Build a built-in template, unless that has been done."""
        await self._node.builder.ensure(name)

    @property
    def runtime(self) -> str:
        """The name of the runtime that releases run on."""
        return self._node.info.runtime

    async def put(
        self,
        organization_id: str,
        name: str,
        description: str | None,
        policy: NetworkPolicy | None,
        idle: IdlePolicy | None,
        *,
        replacing: bool,
    ) -> None:
        def store(tx: Transaction) -> None:
            vetted = (
                self._policies.validate(tx, organization_id, policy).as_json() if policy else None
            )
            now = time.time()
            new = Template(
                id=new_id("tpl"),
                organization_id=organization_id,
                name=name,
                description=description,
                network_policy=vetted,
                idle=idle,
                created_at=now,
                updated_at=now,
            )
            existing = templates.find(tx, organization_id=organization_id)
            if old := next((each for each in existing if each.name == name), None):
                if not replacing:
                    raise ConflictError(f"there is a template {name} already", field="name")
                templates.update(tx, replace(new, id=old.id, created_at=old.created_at))
            elif len(existing) >= MAX_TEMPLATES:
                raise FailedPreconditionError(f"there are {MAX_TEMPLATES} templates already")
            else:
                templates.insert(tx, new)
            action = "template.update" if old else "template.create"
            audit.record(
                tx, organization_id, action, name, **policy_summary(policy) if policy else {}
            )

        if releases.is_reserved(name, self._node.info.built_in_templates):
            raise _unchangeable(name)
        await self._database.write(store)

    async def names(self, organization_id: str) -> list[str]:
        own = await self._database.read(templates.find, organization_id=organization_id)
        ours = self._node.info.built_in_templates.keys() - built_in.ALIASES.keys()
        return sorted(ours | {each.name for each in own})

    async def get(self, organization_id: str, name: str) -> Listing:
        if await self.is_built_in(organization_id, name):
            shape = self._node.info.built_in_templates[name]
            release = await self._node.builder.describe(name)
            built = release.built_at if release else 0
            planned = built_in.ON_DEMAND.get(built_in.canonical(name))
            template = Template(
                id="",
                organization_id="",
                name=name,
                description=release.description if release else planned,
                created_at=built,
                updated_at=built,
            )
            if release is None:  # It is built on first use.
                return Listing(template, [])
            row = TemplateRelease(
                template_id="",
                digest=release.digest,
                shape=shape,
                start_command=None,
                built_at=built,
                tags=[LATEST],
            )
            return Listing(template, [(row, release)])

        def read(tx: Transaction) -> tuple[Template, list[TemplateRelease]]:
            template = releases.owned_template(tx, organization_id, name)
            return template, templates.releases(tx, template.id)

        template, rows = await self._database.read(read)
        described = [(row, await self._node.builder.describe(row.digest)) for row in rows]
        return Listing(template, [(row, release) for row, release in described if release])

    async def tag(self, organization_id: str, reference: str, tag: str) -> None:
        def change(tx: Transaction) -> None:
            _, release = releases.resolve(tx, organization_id, reference)
            publish(tx, replace(release, tags=[tag]))
            audit.record(
                tx, organization_id, "template.tag", reference, tag=tag, digest=release.digest
            )

        await self._change(organization_id, reference, change)

    async def delete(self, organization_id: str, reference: str) -> None:
        """`name` is the whole template, `name:tag` that tag, and `name@digest` that release."""

        def change(tx: Transaction) -> None:
            if "@" in reference:
                templates.delete_release(tx, releases.resolve(tx, organization_id, reference)[1])
            elif ":" in reference:
                template, _ = releases.resolve(tx, organization_id, reference)
                templates.untag(tx, template.id, [TemplateReference.parse(reference).tag])
            else:
                template = releases.owned_template(tx, organization_id, reference)
                if any(each.template_id == template.id for each in builds.unfinished(tx)):
                    raise ConflictError("the template is being built; cancel that first")
                templates.delete(tx, template.id)
            audit.record(tx, organization_id, "template.delete", reference)

        await self._change(organization_id, reference, change)
        with suppress(SpaceboxError):  # Its image may be in the build cache, and counts there now.
            await self._meter.measure(organization_id)

    async def prune(self, organization_id: str) -> tuple[int, int]:
        """Delete untagged releases and the build cache. Returns how many, and the cache's bytes."""

        def change(tx: Transaction) -> int:
            if builds.unfinished(tx, organization_id):
                raise ConflictError("a build is under way, and needs the cache")
            untagged = [
                release
                for template in templates.find(tx, organization_id=organization_id)
                for release in templates.releases(tx, template.id)
                if not release.tags
            ]
            for release in untagged:
                templates.delete_release(tx, release)
            audit.record(tx, organization_id, "template.prune", releases=len(untagged))
            return len(untagged)

        count = await self._change(organization_id, "", change)
        freed = await self._node.builder.clear_cache(organization_id)
        await self._meter.measure(organization_id)
        return count, freed

    async def collect(self) -> None:
        """Remove the files of what is recorded as deleted, once nothing is about to use them."""

        def read(tx: Transaction) -> tuple[set[str], set[str], list[str]]:
            if not (pending := deletions.pending(tx)):
                return set(), set(), []
            unused = pending - templates.needed_digests(tx) - builds.needed_digests(tx)
            # Another template has it, whose own delete will be recorded.
            shared = pending & templates.released_digests(tx)
            return unused, shared, [each.id for each in builds.unfinished(tx)]

        async with self._collecting:  # Or an older list could outlast a newer one.
            await self._pools.apply()
            unused, shared, building = await self._database.read(read)
            removed = await self._node.builder.delete(unused, building) if unused else []

            def finish(tx: Transaction) -> None:
                deletions.finish(tx, {*removed, *read(tx)[1]})

            if removed or shared:
                await self._database.write_unsynced(finish)

    async def _change(self, owner: str, reference: str, change: Callable[[Transaction], T]) -> T:
        if await self.is_built_in(owner, TemplateReference.parse(reference).name):
            raise _unchangeable(reference)
        result = await self._database.write(change)
        await self.collect()
        return result


def _unchangeable(reference: str) -> ConflictError:
    return ConflictError(f"{reference} is built in, and can't be changed", reason="built_in")


def publish(tx: Transaction, release: TemplateRelease) -> None:
    templates.put_release(tx, release)
    if sum(len(each.tags) for each in templates.releases(tx, release.template_id)) > MAX_TAGS:
        raise FailedPreconditionError(f"a template may have at most {MAX_TAGS} tags")
