"""The checks of `spacebox doctor`."""

import asyncio
import math
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal

from spacebox.cli.admin import local_database
from spacebox.client.transport import local
from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.host import programs
from spacebox.host.isolation import cgroups
from spacebox.host.setup import hardening, kvm, requirements
from spacebox.images.recipes import REQUIRED
from spacebox.model.errors import HostError, SpaceboxError
from spacebox.model.sandbox.spec import MIB
from spacebox.node.host_assets import AssetBuilder
from spacebox.node.integrity.scan import Damage
from spacebox.node.sandbox import unrestorable
from spacebox.orphans import new_database
from spacebox.orphans.service import Orphans
from spacebox.server import damage, notices, preparation, tls
from spacebox.store import inventory

_SETUP = "spacebox setup"
_MAX_LISTED = 20
_UPDATE_AFTER_DAYS = 30
_RENEW_WITHIN = timedelta(days=14)


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warn", "fail"]
    detail: str
    fix: str | None = None


def run_all(paths: Paths, settings: Settings) -> Iterator[Check]:
    builder = AssetBuilder(paths, settings)
    try:
        if own_kernel := builder.recipes.own_kernel:
            own_kernel.fingerprint()
    except HostError as error:  # No image can be named without it.
        yield Check("kernel", "fail", error.message, "correct that setting, or remove it")
        return
    damaged = damage.find(paths)
    prerequisites = [_packages(builder), _jail(), _images(builder, damaged)]
    yield from prerequisites
    yield from _updates(builder)
    yield from _checksums(damaged)
    yield _cgroups()
    yield _user()
    if settings.accelerator != "tcg" and (refusal := kvm.obstacle()):
        yield Check("kvm", "warn", f"not permitted, so not tried: {refusal[0]}", refusal[1])
    yield _network(builder)
    yield _templates()
    if all(check.status == "ok" for check in prerequisites):
        yield from _runtime(builder)
    for name, detail, fix in hardening.inspect():
        yield Check(name, "warn" if fix else "ok", detail, fix)
    yield _disk(paths, settings)
    yield from _orphans(paths, settings)
    yield from _tls(settings)
    server = local.find(paths)
    # A running server may have been given a different --listen.
    if notices.of_listener(settings) or (server and notices.UNENCRYPTED in server.notices):
        yield Check("tls", "warn", notices.PLAIN_HTTP, notices.TLS_FIX)
    yield Check("server", "ok", f"running at {server.url}" if server else "not running")


def _packages(builder: AssetBuilder) -> Check:
    if missing := preparation.missing_packages(builder):
        return Check("packages", "fail", f"missing: {', '.join(missing)}", _SETUP)
    return Check("packages", "ok", "all installed")


def _jail() -> Check:
    if programs.find("bwrap") is None:
        return Check("jail", "fail", "bubblewrap is not installed", _SETUP)
    if obstacle := requirements.jail_obstacle():
        return Check("jail", "fail", *obstacle)
    return Check("jail", "ok", "bubblewrap can make its namespaces")


def _images(builder: AssetBuilder, damaged: list[Damage]) -> Check:
    missing = builder.recipes.missing(builder.images)
    if "seed" in missing and (fix := requirements.subordinate_ids_fix()):
        return Check("images", "fail", "this user lacks subordinate ids to build them with", fix)
    if missing:
        return Check("images", "fail", f"not built: {', '.join(missing)}", _SETUP)
    folders = {each.folder.name for each in damaged}
    if corrupt := [name for name in REQUIRED if builder.recipes.keys[name] in folders]:
        return Check("images", "fail", f"damaged: {', '.join(corrupt)}", _SETUP)
    return Check("images", "ok", "the kernel, the tools drive and the seed template are built")


def _updates(builder: AssetBuilder) -> Iterator[Check]:
    if not (fetched := builder.recipes.fetched_at(builder.images)):
        return
    days = {name: int(time.time() - when) // 86400 for name, when in fetched.items()}
    if old := [f"{name} ({age} days)" for name, age in days.items() if age > _UPDATE_AFTER_DAYS]:
        detail = f"these images may lack Debian's security fixes: {', '.join(old)}"
        yield Check("updates", "warn", detail, f"{_SETUP} --update")
    else:
        yield Check(
            "updates", "ok", f"the oldest image's packages are {max(days.values())} days old"
        )


def _checksums(damaged: list[Damage]) -> Iterator[Check]:
    for detail, fix in damage.by_fix(damaged):
        yield Check("checksums", "fail", detail, fix)
    if not damaged:
        yield Check("checksums", "ok", "every image, dataset and snapshot was read, and is sound")


def _cgroups() -> Check:
    found = cgroups.discover()
    if not found.missing and found.version == 1:
        detail = (
            "v1: CPU, memory and tasks are limited, but snapshots restore more slowly than on v2"
        )
        return Check("cgroups", "warn", detail, "boot with systemd.unified_cgroup_hierarchy=1")
    if not found.missing:
        return Check("cgroups", "ok", "v2: CPU, memory and tasks are limited")
    detail = f"v{found.version}: no limits on {', '.join(found.missing)}, beyond each VM's own size"
    fix = "run the server as root"
    if found.version == 2 and os.geteuid() != 0:
        fix = f"{requirements.setup_for_this_user()}, or {fix}"
    return Check("cgroups", "warn", detail, fix)


def _user() -> Check:
    if os.geteuid() == 0:
        return Check("user", "ok", "root: each VMM runs as an unprivileged uid of its own")
    detail = "not root: VMMs share this user's uid, and only their jails keep them apart"
    return Check("user", "warn", detail, "run the server as root")


def _network(builder: AssetBuilder) -> Check:
    if obstacle := builder.network_obstacle:
        return Check("network", "warn", f"guests have none, because {obstacle[0]}", obstacle[1])
    return Check("network", "ok", "each guest gets a tap in a namespace with no route out")


def _templates() -> Check:
    if missing := requirements.missing_for_templates():
        return Check("templates", "warn", f"building one needs {', '.join(missing)}", _SETUP)
    return Check("templates", "ok", "images can be pulled and converted")


def _runtime(builder: AssetBuilder) -> Iterator[Check]:
    try:
        host = builder.build()
    except SpaceboxError as error:
        yield Check("runtime", "fail", error.message)
        return
    runtime, caveats = host.runtime, notices.of_runtime(host)
    # Without permission to use KVM there was no trial boot, so there is none to repeat.
    can_retry = caveats and not kvm.obstacle()
    fix = f"{_SETUP} --retry-kvm, once that is put right" if can_retry else None
    detail = f"{runtime.name} on {runtime.accelerator}"
    if caveats:
        detail += f": {' '.join(caveats)}"
    yield Check("runtime", "warn" if caveats else "ok", detail, fix)
    if host.bases.is_missing("seed", builder.settings.default_shape):
        yield Check("snapshot", "warn", "the first create will have to build one", _SETUP)
    elif runtime.capabilities.base_snapshots:
        yield Check("snapshot", "ok", "the seed template has its base snapshot")
    yield from _suspended(builder.paths, runtime.compatibility)


def _suspended(paths: Paths, compatibility: dict[str, str]) -> Iterator[Check]:
    found = unrestorable.find(paths.sandboxes, compatibility)
    for why, ids in found.items():
        fix = "go back to what saved them, or `spacebox start ID`, which keeps only the disk"
        yield Check("suspended", "warn", f"{', '.join(ids)} can't wake: {why}", fix)
    if not found:
        yield Check("suspended", "ok", "this host can restore the memory of each")


def _tls(settings: Settings) -> Iterator[Check]:
    try:
        identity = tls.load(settings)
    except SpaceboxError as error:
        yield Check("tls", "fail", error.message)
        return
    if identity:
        end = identity.certificate.not_valid_after_utc
        soon = end - datetime.now(UTC) < _RENEW_WITHIN
        fix = "renew it, and restart the server" if soon else None
        yield Check("tls", "warn" if soon else "ok", f"the certificate ends on {end:%Y-%m-%d}", fix)


def _disk(paths: Paths, settings: Settings) -> Check:
    nearest = next(path for path in (paths.home, *paths.home.parents) if path.exists())
    free = shutil.disk_usage(nearest).free // MIB
    if free < settings.min_free_disk_mib:
        fix = "free some space, or move SPACEBOX_HOME"
        return Check("disk", "fail", f"only {free} MiB free in {paths.home}", fix)
    return Check("disk", "ok", f"{free // 1024} GiB free in {paths.home}")


def _orphans(paths: Paths, settings: Settings) -> Iterator[Check]:
    try:
        if local_database.needs_migration(paths, settings):  # An older server may be using it.
            detail = "not looked for until the database is migrated"
            yield Check("orphans", "warn", detail, "spacebox serve")
            return
        with Orphans.open(paths, settings) as service:
            is_lost, found = asyncio.run(_is_lost(service)), asyncio.run(service.all())
            missing = asyncio.run(service.missing_folders())
    except SpaceboxError as error:
        yield Check("database", "fail", error.message)
        return
    if is_lost:
        detail = "the home has been used, but its database is missing or new"
        yield Check("database", "fail", detail, new_database.FIX)
    for folder in missing[:_MAX_LISTED]:
        fix = "mount or copy it back, restore a backup, or delete what it belonged to"
        yield Check("files", "fail", f"{folder} is missing", fix)
    needs = " (with SPACEBOX_DATABASE_URL set)" if paths.node_id.exists() else ""
    for each in found[:_MAX_LISTED]:
        size_mib = math.ceil(each.size_bytes / MIB)
        detail = f"the {each.kind} {each.id} ({size_mib} MiB) is kept: {each.why}"
        fix = f"`spacebox orphans recover {each.id}`{needs}, or `{each.remove_command}`"
        yield Check("orphans", "warn", detail, fix)
    if len(found) > _MAX_LISTED:
        yield Check(
            "orphans", "warn", f"and {len(found) - _MAX_LISTED} more", "spacebox orphans ls"
        )
    if not found:
        yield Check("orphans", "ok", "all that is stored has its record")


async def _is_lost(service: Orphans) -> bool:
    if service.paths.node_id.exists() or not new_database.home_is_used(service.paths):
        return False
    return service.database is None or await service.database.read(inventory.is_new)
