"""Carries out builds: a few at once, and each template's in order.

As with operations, one stays unfinished in the database until its outcome is there. So the next
server runs it again, and the cache holds the steps that were done.
"""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from weakref import WeakValueDictionary

import attrs
import structlog
from pydantic import TypeAdapter

from spacebox.config.settings import Settings
from spacebox.control.accounts import quotas
from spacebox.control.accounts.storage_meter import StorageMeter
from spacebox.control.network.policies import Policies
from spacebox.control.operations.failures import explain
from spacebox.control.operations.notifier import Notifier
from spacebox.control.templates.service import Templates, publish
from spacebox.model.errors import BuildError, OutageError, SpaceboxError
from spacebox.model.network.policy import NetworkPolicy
from spacebox.model.node import Node
from spacebox.model.records import Build, TemplateRelease
from spacebox.model.sandbox.spec import MIB, Shape
from spacebox.model.templates.builds import BuildSpec, Release
from spacebox.model.templates.recipe import Recipe
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import builds, credentials, deletions, templates
from spacebox.util.redaction import loggable
from spacebox.util.tasks import background_task, periodic
from spacebox.util.text import storable
from spacebox.util.vault import Vault

log = structlog.get_logger()

# Announced when a build is accepted or canceled.
BUILDS = "builds"
MAX_LOG_CHARACTERS = 16 * MIB
_FLUSH_SECONDS = 0.2
_RETRY_SECONDS = 2


@dataclass(frozen=True)
class BuildRequest:
    organization_id: str
    recipe: Recipe
    build_shape: Shape
    shape: Shape
    network_policy: NetworkPolicy
    force: bool
    tags: list[str]
    logins: dict[str, tuple[str, str]] = field(repr=False)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)


_REQUEST = TypeAdapter(BuildRequest)


class _Log:
    def __init__(self) -> None:
        self._pending: list[str] = []
        self._room = MAX_LOG_CHARACTERS

    def add(self, text: str) -> None:
        if self._room > 0:
            self._pending.append(storable(text[: self._room]))
            self._room -= len(text)
            if self._room <= 0:
                self._pending.append("\n==> the log is full, and the rest is left out\n")

    def take(self) -> str:
        text, self._pending = "".join(self._pending), []
        return text


@attrs.frozen(kw_only=True)
class BuildExecutor:
    _database: Database
    _node: Node
    _settings: Settings
    _vault: Vault
    _notifier: Notifier
    _policies: Policies
    _meter: StorageMeter
    _templates: Templates
    _running: dict[str, asyncio.Task[None]] = attrs.field(init=False, factory=dict)
    _lanes: WeakValueDictionary[str, asyncio.Lock] = attrs.field(
        init=False, factory=WeakValueDictionary
    )

    @property
    def idle(self) -> bool:
        return not self._running

    def seal(self, request: BuildRequest, build_id: str) -> bytes:
        text = _REQUEST.dump_json(request, by_alias=True, exclude_defaults=True).decode()
        return self._vault.seal(text, build_id)

    async def run(self) -> None:
        """Keep what runs here in step with what is unfinished. One server at a time does."""

        def read(tx: Transaction, running: set[str]) -> tuple[list[Build], list[str]]:
            unfinished = builds.unfinished(tx)
            ended = (builds.get(tx, each) for each in running - {each.id for each in unfinished})
            return unfinished, [each.id for each in ended if each and each.state == "canceled"]

        slots = asyncio.Semaphore(self._settings.max_builds)
        async with asyncio.TaskGroup() as tasks:
            while True:
                news = self._notifier.next(BUILDS)
                with suppress(SpaceboxError):
                    unfinished, canceled = await self._database.read(read, set(self._running))
                    for build in (each for each in unfinished if each.id not in self._running):
                        self._running[build.id] = tasks.create_task(self._run(build, slots))
                        self._running[build.id].add_done_callback(partial(self._forget, build.id))
                    for task in filter(None, map(self._running.get, canceled)):
                        if not task.cancelling():
                            task.cancel()
                await self._notifier.wait(news)

    async def cancel(self, build_id: str) -> None:
        if await self._database.write(builds.finish, build_id, "canceled", error="it was canceled"):
            self._notifier.announce(BUILDS)
            if task := self._running.get(build_id):
                await asyncio.wait([task])
            self._notifier.announce(build_id)

    def _forget(self, build_id: str, _: object) -> None:
        del self._running[build_id]

    async def _run(self, build: Build, slots: asyncio.Semaphore) -> None:
        async with self._lanes.setdefault(build.template_id, asyncio.Lock()), slots:
            while True:
                try:
                    await self._attempt(build)
                    break
                except SpaceboxError as error:  # The build is still queued in the database.
                    log.warning("a build is held up", build_id=build.id, why=loggable(error))
                    await asyncio.sleep(_RETRY_SECONDS)
        with suppress(SpaceboxError, OSError):  # The next collection makes up for it.
            await self._templates.collect()
            for template in await self._database.read(templates.find, id=build.template_id):
                await self._meter.measure(template.organization_id)
        self._notifier.announce(build.id)

    async def _attempt(self, build: Build) -> None:
        if (sealed := await self._database.write_unsynced(builds.claim, build.id)) is None:
            return
        printed = _Log()

        async def flush() -> None:
            if text := printed.take():
                await self._database.write_unsynced(builds.append_log, build.id, text)
                self._notifier.announce(build.id)

        try:
            if (text := self._vault.open(sealed, build.id)) is None:
                raise BuildError("the server's secret key has changed since the build was accepted")
            request = _REQUEST.validate_json(text)
            async with background_task(periodic(_FLUSH_SECONDS, flush)):
                release = await self._build(build, request, printed)
            await flush()
            await self._database.write(_succeed, build, request, release)
        except OutageError:
            raise
        except Exception as cause:
            await flush()
            why = storable(explain(cause, build.id).message)
            await self._database.write(builds.finish, build.id, "failed", error=why)

    async def _build(self, build: Build, request: BuildRequest, printed: _Log) -> Release:
        owner = request.organization_id
        egress = await self._database.read(self._policies.egress_for, owner, request.network_policy)
        egress = replace(egress, organization_id=owner, user_id=build.id)
        await self._node.check_room(request.build_shape)
        spec = BuildSpec(
            id=build.id,
            owner=owner,
            recipe=request.recipe,
            build_shape=request.build_shape,
            shape=request.shape,
            egress=egress,
            force=request.force,
            logins=request.logins,
            secrets=request.secrets,
            quota_mib=await self._meter.quota_mib(owner),
        )
        seconds = self._settings.build_timeout_seconds

        async def announce(digest: str) -> None:
            await self._database.write(_expect, build.id, owner, digest)

        try:
            async with self._meter.build(owner), asyncio.timeout(seconds):
                return await self._node.builder.build(spec, printed.add, announce)
        except TimeoutError:
            raise BuildError(f"it took more than build_timeout_seconds, {seconds:g} s") from None


def _expect(tx: Transaction, build_id: str, organization_id: str, digest: str) -> None:
    """Mark a release for collection before it is stored, in case its build fails."""
    builds.add_needed(tx, build_id, digest)
    deletions.record(tx, organization_id, digest, None)


def _succeed(tx: Transaction, build: Build, request: BuildRequest, release: Release) -> None:
    warning = release.warning and storable(release.warning)
    if not builds.finish(tx, build.id, "succeeded", digest=release.digest, warning=warning):
        return
    credentials.release(tx, request.network_policy.reference_ids)
    now, start, owner = time.time(), release.start_command, request.organization_id
    counted = templates.released_digests(tx, organization_id=owner)
    if release.digest not in counted | deletions.sizes_in_use(tx, owner).keys():
        quotas.check_storage(tx, owner, release.size_bytes)
    publish(
        tx,
        TemplateRelease(
            template_id=build.template_id,
            digest=release.digest,
            shape=request.shape,
            start_command=start,
            built_at=now,
            tags=request.tags,
            size_bytes=release.size_bytes,
            warning=warning,
        ),
    )
    [template] = templates.find(tx, id=build.template_id)
    metadata = request.recipe.metadata
    description = (metadata.description if metadata else None) or template.description
    templates.update(tx, replace(template, description=description, updated_at=now))
