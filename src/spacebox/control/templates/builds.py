"""Accepts builds, and shows an organization how each is going."""

import time
from collections.abc import AsyncIterable, AsyncIterator, Collection
from dataclasses import dataclass, field
from functools import partial

import attrs

from spacebox.config.settings import Settings
from spacebox.control.accounts import quotas
from spacebox.control.accounts.audit import policy_summary
from spacebox.control.accounts.storage_meter import StorageMeter
from spacebox.control.network.policies import Policies
from spacebox.control.operations.notifier import Notifier
from spacebox.control.ownership import owned_snapshot
from spacebox.control.sandboxes import shapes
from spacebox.control.templates import releases
from spacebox.control.templates.build_executor import BUILDS, BuildExecutor, BuildRequest
from spacebox.control.templates.pinning import Pinner
from spacebox.model.errors import (
    BuildError,
    FailedPreconditionError,
    NotFoundError,
    OutageError,
    RateLimitedError,
    SpaceboxError,
)
from spacebox.model.ids import new_id
from spacebox.model.network.policy import DENY_ALL, NetworkPolicy
from spacebox.model.node import Node
from spacebox.model.operations import IdempotencyKey
from spacebox.model.records import Build, BuildLogEntry, TemplateRelease
from spacebox.model.sandbox.spec import MIB, Shape
from spacebox.model.templates import references
from spacebox.model.templates.builds import LATEST, BaseConfig
from spacebox.model.templates.recipe import BuildConfig, FromImage, Origin, Recipe
from spacebox.model.templates.references import ImagePull, Login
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
    # For secret mounts, in base64 by id.
    secrets: dict[str, str] = field(default_factory=dict, repr=False)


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
        default_shape = None
        if source := new.recipe.origin.from_snapshot:
            snapshot = await self._database.read(owned_snapshot, organization_id, source.id)
            default_shape = snapshot.shape
        shape = shapes.resolve_shape(new.resources, self._settings, default_shape)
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
            pinner = Pinner(tx, organization_id, self._built_in, name, new.tags or [LATEST])
            recipe = pinner.recipe(new.recipe)
            request = BuildRequest(
                organization_id=organization_id,
                recipe=recipe,
                build_shape=build_shape,
                shape=shape,
                network_policy=policy,
                force=new.force,
                tags=new.tags or [LATEST],
                logins=new.logins,
                secrets=new.secrets,
            )
            build = Build(new.id or new_id("build"), template.id, "queued", time.time())
            sealed = self._build_executor.seal(request, build.id)
            builds.insert(tx, build, sealed, recipe.stored_origins)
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

    async def inspect_base(
        self,
        organization_id: str,
        name: str,
        tags: list[str],
        reference: str | None,
        logins: dict[str, Login],
    ) -> BaseConfig:
        """Describe what `FROM reference` would mean in a build of `name` with these tags."""

        def pin(tx: Transaction, reference: str) -> Origin:
            pinner = Pinner(tx, organization_id, self._built_in, name, tags or [LATEST])
            return pinner.origin(Origin(from_any=FromImage(reference=reference)), "FROM")

        builder = self._node.builder
        if reference is None:
            return await builder.inspect(organization_id, None)
        if template := (await self._database.read(pin, reference)).from_template:
            return await builder.inspect(organization_id, template.base)
        image = references.parse(reference)
        pull = ImagePull(organization_id, str(image), logins.get(image.registry))
        try:
            return await builder.inspect(organization_id, pull)
        except OutageError:
            raise
        except SpaceboxError as error:
            # As it would fail the build. A client must not take it for a fault of ours, and retry.
            raise BuildError(error.message) from None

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

    @property
    def _built_in(self) -> Collection[str]:
        return self._node.info.built_in_templates
