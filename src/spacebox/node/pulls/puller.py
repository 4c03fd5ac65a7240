"""Gives a create or a build the image that a reference names, from the cache where it can."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

import structlog

from spacebox.host import files
from spacebox.host.checksums import folders
from spacebox.images.cache import key_of
from spacebox.images.oci.convert import Converter
from spacebox.images.templates import IMAGE, Config, Manifest
from spacebox.model.errors import SpaceboxError, UnavailableError
from spacebox.model.sandbox.spec import MIB, PulledImage
from spacebox.model.templates import references
from spacebox.model.templates.references import ImagePull
from spacebox.node import work_directories
from spacebox.node.pulls import failures
from spacebox.node.pulls.download import Download
from spacebox.node.pulls.image_cache import ImageCache, Lookup
from spacebox.node.pulls.registry import Registries
from spacebox.util.tasks import uninterrupted, with_timeout

log = structlog.get_logger()

T = TypeVar("T")
Report = Callable[[str], None]

# A registry gets this long to confirm a tag, if a mirror or the cache could stand in for it.
_CHECK_SECONDS = 15
_PATIENT_CHECK_SECONDS = 120
# Each is a jailed process.
_CHECKS_AT_ONCE = 32


@dataclass
class _Callers:
    """Those who want one reference at the same time. They take turns, so only the first pulls."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    reports: list[Report] = field(default_factory=list)
    failure: tuple[float, SpaceboxError] | None = None

    def report(self, line: str) -> None:
        for report in self.reports:
            report(line)


class Puller:
    def __init__(self, registries: Registries, converter: Converter, cache: ImageCache) -> None:
        self.cache = cache
        self._registries = registries
        self._converter = converter
        self._settings = registries.settings
        self._slots = asyncio.Semaphore(self._settings.max_pulls)
        self._checks = asyncio.Semaphore(_CHECKS_AT_ONCE)
        self._callers: WeakValueDictionary[object, _Callers] = WeakValueDictionary()
        self._has_grown = False

    @asynccontextmanager
    async def image(
        self, pull: ImagePull, report: Report
    ) -> AsyncIterator[tuple[str, PulledImage]]:
        """Yield the image's key among the templates. It stays in the cache while the body runs."""
        began = time.monotonic()
        callers = self._callers.setdefault((pull.owner, pull.reference, pull.login), _Callers())
        try:
            with ExitStack() as pins:
                callers.reports.append(report)
                pins.callback(callers.reports.remove, report)
                async with callers.turn:
                    if callers.failure and callers.failure[0] > began:
                        raise callers.failure[1]
                    try:
                        lookup = await self._look_up_and_pull(pull, callers.report, pins)
                    except SpaceboxError as error:
                        callers.failure = time.monotonic(), error
                        raise
                key = self.cache.key(pull.owner, lookup.digest)
                size = (self.cache.images.directory / key / IMAGE).stat().st_size
                yield key, PulledImage(lookup.digest, size, lookup.warning)
        finally:
            if self._has_grown:
                await uninterrupted(self.trim())

    async def config(self, pull: ImagePull) -> Config:
        """Return an image's config, without its layers."""

        async def fetch(download: Download, digest: str) -> Config:
            _, manifest = await download.manifest(digest)
            return Config.of_image(await download.config(manifest))

        with ExitStack() as pins:
            cached = await self._cached(pull, self.cache.lookup(pull), pins)
            try:
                async with self._checks:
                    return await self._from_any_source(pull, lambda _: None, fetch, bool(cached))
            except UnavailableError:
                if cached is None:
                    raise
                key = self.cache.key(pull.owner, cached.digest)
                return Manifest.read(self.cache.images.directory / key)
            finally:
                await uninterrupted(self.trim())

    async def trim(self) -> None:
        self._has_grown = False
        await asyncio.to_thread(self.cache.trim, self._settings.image_cache_mib * MIB)

    async def _look_up_and_pull(self, pull: ImagePull, report: Report, pins: ExitStack) -> Lookup:
        cached, now = await self._cached(pull, self.cache.lookup(pull), pins), time.time()
        if cached and not pull.always_check:
            is_pinned = references.parse(pull.reference).digest and not cached.warning
            if is_pinned or 0 <= now - cached.asked_at < self._settings.image_check_seconds:
                return cached

        async def check(_: Download, digest: str) -> Lookup | None:
            lookup = Lookup(digest=digest, confirmed_at=now, asked_at=now)
            return await self._cached(pull, lookup, pins)

        async def fetch(download: Download, digest: str) -> Lookup:
            if not await check(download, digest):
                try:
                    await self._pull(pull, download, digest)
                finally:
                    self._has_grown = True
            return Lookup(digest=digest, confirmed_at=now, asked_at=now)

        try:
            async with self._checks:
                lookup = await self._from_any_source(pull, lambda _: None, check, bool(cached))
            if lookup is None:
                # It waits outside a session, so that images which are cached don't wait behind it.
                async with self._slots:
                    lookup = await self._from_any_source(pull, report, fetch, bool(cached))
            by_digest = replace(references.parse(pull.reference), tag=None, digest=lookup.digest)
            self.cache.remember(replace(pull, reference=str(by_digest)), lookup)
        except UnavailableError as error:
            if cached is None:
                raise
            when = f"{datetime.fromtimestamp(cached.confirmed_at, UTC):%Y-%m-%d %H:%M} UTC"
            warning = f"using the cached {pull.reference}, last confirmed {when}: {error.message}"
            lookup = cached.model_copy(update={"asked_at": time.time(), "warning": warning})
        self.cache.remember(pull, lookup)
        return lookup

    async def _cached(
        self, pull: ImagePull, lookup: Lookup | None, pins: ExitStack
    ) -> Lookup | None:
        """Pin the image, and return `lookup` if that is here and intact."""
        if lookup is None:
            return None
        folder = pins.enter_context(self.cache.pinned(self.cache.key(pull.owner, lookup.digest)))
        if folder is None or not await folders.is_intact(folder):
            return None
        os.utime(folder)
        return lookup

    async def _from_any_source(
        self,
        pull: ImagePull,
        report: Report,
        fetch: Callable[[Download, str], Awaitable[T]],
        is_cached: bool,
    ) -> T:
        """Try each mirror, with no login, and then the registry itself."""
        reference = references.parse(pull.reference)

        async def attempt(source: references.ImageReference) -> T:
            mirror, architecture = source is not reference, self._converter.arch.debian
            login = None if mirror else pull.login
            async with (
                work_directories.temporary(self.cache.paths, "the image") as work,
                self._registries.session(source, login, work, mirror=mirror) as session,
            ):
                seconds = _CHECK_SECONDS if mirror or is_cached else _PATIENT_CHECK_SECONDS
                try:
                    digest = await with_timeout(session.current_digest(), seconds)
                except TimeoutError:
                    raise failures.stalled(source, seconds) from None
                (directory := work / "download").mkdir()
                blobs = self.cache.blobs(pull.owner)
                download = Download(session, blobs, directory, architecture, report)
                return await fetch(download, digest)

        for mirror in self._registries.mirrors_of(reference):
            try:
                return await attempt(mirror)
            except SpaceboxError as error:
                log.info("a mirror was passed over", mirror=mirror.registry, why=error.code)
                report(f"the mirror {mirror.registry} failed: {error.message}")
        return await attempt(reference)

    async def _pull(self, pull: ImagePull, download: Download, digest: str) -> None:
        seconds, target = self._settings.build_timeout_seconds, download.work.with_name(IMAGE)
        try:
            async with asyncio.timeout(seconds):
                own_digest, manifest = await download.manifest(digest)
                await download.config(manifest)
                await download.layers(manifest)
                download.report("unpacking the layers")
                converter = replace(self._converter, quota_mib=pull.quota_mib)
                image = await converter.from_download(
                    download.work, own_digest, target.parent, target
                )
        except TimeoutError:
            message = f"the pull took more than build_timeout_seconds, {seconds:g} s"
            raise UnavailableError(message) from None
        key = self.cache.key(pull.owner, digest)

        def fill(folder: Path) -> None:
            self.cache.drop_bases(key)
            files.link_or_copy(target, folder / IMAGE)
            # Made from the cache's key, so that it never equals a release's digest.
            name = f"sha256:{key_of(key)}"
            config = vars(Config.of_image(image))
            Manifest(description="", digest=name, built_at=time.time(), **config).write(folder)

        await asyncio.to_thread(self.cache.images.get, key, fill)
