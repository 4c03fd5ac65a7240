"""Accepts builds, and shows an organization how each is going."""

import time
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass, replace
from functools import partial

import attrs

from spacebox.config.settings import Settings
from spacebox.control.accounts import quotas
from spacebox.control.accounts.audit import policy_summary
from spacebox.control.accounts.storage_meter import StorageMeter
from spacebox.control.network.policies import Policies
from spacebox.control.operations.notifier import Notifier
from spacebox.control.sandboxes import shapes
from spacebox.control.templates import releases
from spacebox.control.templates.build_executor import BUILDS, BuildExecutor, BuildRequest
from spacebox.model.errors import (
    FailedPreconditionError,
    InvalidRequestError,
    NotFoundError,
    RateLimitedError,
)
from spacebox.model.ids import new_id
from spacebox.model.network.policy import DENY_ALL, NetworkPolicy
from spacebox.model.node import Node
from spacebox.model.operations import IdempotencyKey
from spacebox.model.records import Build, BuildLogEntry, TemplateRelease
from spacebox.model.sandbox.spec import MIB, Shape
from spacebox.model.templates import references
from spacebox.model.templates.builds import LATEST, TemplateReference
from spacebox.model.templates.recipe import BuildConfig, FromTemplate, Origin, Recipe
from spacebox.store.database import Database, Transaction, after_commit
from spacebox.store.queries import audit, builds, idempotency, templates

MAX_UNFINISHED = 100
MAX_RELEASES = 1000
_LOG_BATCH = 64


@dataclass(frozen=True)
class NewBuild:
    recipe: Recipe
    force: bool
    tags: list[str]
    network_policy: NetworkPolicy | None
    resources: dict[str, int]
    logins: dict[str, tuple[str, str]]
    id: str | None = None


@attrs.frozen(kw_only=True)
class Builds:
    _database: Database
    _node: Node
    _settings: Settings
    _notifier: Notifier
    _policies: Policies
    _meter: StorageMeter
    _build_executor: BuildExecutor

    async def has_blob(self, organization_id: str, sha256: str) -> bool:
        return await self._node.builder.has_blob(organization_id, sha256)

    async def put_blob(self, owner: str, sha256: str | None, data: AsyncIterable[bytes]) -> str:
        async with self._meter.upload(owner, data) as counted:
            digest = await self._node.builder.put_blob(owner, sha256, counted)
            # Measure before the reservation ends, so that the blob always counts.
            await self._meter.measure(owner)
        return digest

    async def start(
        self, organization_id: str, name: str, new: NewBuild, request_key: IdempotencyKey | None
    ) -> Build:
        build_shape = self._build_shape(new.recipe)
        shape = shapes.resolve_shape(new.resources, self._settings)
        for digest in new.recipe.blobs:
            if not await self.has_blob(organization_id, digest):
                raise FailedPreconditionError(f"the blob {digest} was not uploaded", field="recipe")

        def accept(tx: Transaction) -> Build:
            template = releases.owned_template(tx, organization_id, name)
            if (earlier := idempotency.lookup(tx, request_key)) and (
                build := builds.get(tx, earlier)
            ):
                return build
            if len(builds.unfinished(tx, organization_id)) >= MAX_UNFINISHED:
                raise RateLimitedError(f"{MAX_UNFINISHED} builds are already waiting")
            if len(templates.releases(tx, template.id)) >= MAX_RELEASES:
                raise FailedPreconditionError(f"{name} has {MAX_RELEASES} releases; prune some")
            quotas.check_storage(tx, organization_id)
            stored = template.network_policy
            policy = new.network_policy or (NetworkPolicy(**stored) if stored else DENY_ALL)
            policy = self._policies.validate(tx, organization_id, policy)
            recipe = self._pinned(tx, organization_id, name, new)
            request = BuildRequest(
                organization_id=organization_id,
                recipe=recipe,
                build_shape=build_shape,
                shape=shape,
                network_policy=policy,
                force=new.force,
                tags=new.tags or [LATEST],
                logins=new.logins,
            )
            origins = (stage.origin.from_template for stage in recipe.all_stages)
            build = Build(new.id or new_id("build"), template.id, "queued", time.time())
            sealed = self._build_executor.seal(request, build.id)
            builds.insert(tx, build, sealed, [each.base for each in origins if each])
            idempotency.record(tx, None if earlier else request_key, build.id)
            audit.record(
                tx,
                organization_id,
                "template.build",
                name,
                build_id=build.id,
                **policy_summary(policy),
            )
            after_commit(tx, partial(self._notifier.announce, BUILDS))
            return build

        return await self._database.write(accept)

    async def get(self, organization_id: str, name: str, build_id: str, wait: float = 0) -> Build:
        def read(tx: Transaction) -> Build:
            template = releases.owned_template(tx, organization_id, name)
            if (build := builds.get(tx, build_id)) and build.template_id == template.id:
                return build
            raise NotFoundError("there is no such build", resource="build")

        reader = partial(self._database.read, read)
        return await self._notifier.until(build_id, reader, lambda found: found.done, wait)

    async def cancel(self, organization_id: str, name: str, build_id: str) -> Build:
        await self._build_executor.cancel((await self.get(organization_id, name, build_id)).id)
        return await self.get(organization_id, name, build_id)

    async def release(self, organization_id: str, reference: str) -> TemplateRelease:
        return (await self._database.read(releases.resolve, organization_id, reference))[1]

    async def page(
        self, organization_id: str, name: str, before: str | None, limit: int
    ) -> list[Build]:
        def read(tx: Transaction) -> list[Build]:
            template = releases.owned_template(tx, organization_id, name)
            return builds.page(tx, template.id, before, limit)

        return await self._database.read(read)

    async def log(self, build: Build, after: int, *, follow: bool) -> AsyncIterator[BuildLogEntry]:
        def read(tx: Transaction) -> tuple[list[BuildLogEntry], bool]:
            now = builds.get(tx, build.id)
            return builds.log(tx, build.id, after, _LOG_BATCH), not follow or not now or now.done

        reader = partial(self._database.read, read)
        while pieces := (await self._notifier.eventually(build.id, reader, any))[0]:
            after = pieces[-1].sequence
            for piece in pieces:
                yield piece

    def _build_shape(self, recipe: Recipe) -> Shape:
        settings, config = self._settings, recipe.build_config or BuildConfig()
        default = Shape(settings.build_vcpu, settings.build_memory_mib, settings.build_disk_mib)
        asked = {
            "vcpu": config.vcpu,
            "memory_mib": (config.memory_bytes or 0) // MIB,
            "disk_mib": (config.disk_bytes or 0) // MIB,
        }
        given = {name: value for name, value in asked.items() if value}
        return shapes.resolve_shape(given, settings, default, "recipe.build_config")

    def _pinned(self, tx: Transaction, organization_id: str, name: str, new: NewBuild) -> Recipe:
        """Resolve the recipe's tags now, so that one that moves while it waits changes nothing."""
        recipe, built_in = new.recipe, self._node.info.built_in_templates

        def pin(origin: Origin, label: str | None) -> Origin:
            if either := origin.from_any:
                wanted = TemplateReference.parse(either.reference)
                # A template `node` that is FROM node means the image, at its second build too.
                replaced = wanted.name == name and wanted.tag in (new.tags or [LATEST])
                is_template = wanted.name in built_in or (
                    not replaced and releases.find(tx, organization_id, either.reference)
                )
                base = FromTemplate(base=either.reference)
                origin = Origin(from_template=base) if is_template else Origin(from_image=either)
            if origin.from_image:
                try:
                    references.parse(origin.from_image.reference)
                except InvalidRequestError as error:
                    message = f"{label or 'origin'}: {error.message}"
                    raise InvalidRequestError(message, field="recipe.origin") from None
            if origin.from_template is None:
                return origin
            wanted = TemplateReference.parse(text := origin.from_template.base)
            if wanted.name not in built_in:
                digest = releases.resolve(tx, organization_id, text)[1].digest
                return Origin(from_template=FromTemplate(base=digest))
            if replace(wanted, name="") != TemplateReference(""):
                message = f"{wanted.name} is built in, and has just one release: name it alone"
                raise FailedPreconditionError(message, reason="template_release_not_found")
            return Origin(from_template=FromTemplate(base=wanted.name))

        stages = [s.model_copy(update={"origin": pin(s.origin, s.label)}) for s in recipe.stages]
        return recipe.model_copy(
            update={"origin": pin(recipe.origin, recipe.label), "stages": stages}
        )
