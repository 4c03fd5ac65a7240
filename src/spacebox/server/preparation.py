"""Getting a host ready to serve."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.host import files, programs
from spacebox.host.artifact_cache import ArtifactCache
from spacebox.host.setup import requirements
from spacebox.images.recipes import REQUIRED
from spacebox.model.errors import HostError, InvalidRequestError
from spacebox.model.templates import built_in
from spacebox.node.host_assets import AssetBuilder, HostAssets, host_arch
from spacebox.runtime import select
from spacebox.server import damage, notices
from spacebox.util.terminal import say


def set_up(
    paths: Paths,
    settings: Settings,
    *,
    retry_kvm: bool,
    templates: Sequence[str] = (),
    images_only: bool = False,
    update: bool = False,
) -> None:
    wanted = dict.fromkeys([built_in.SEED, *map(built_in.canonical, templates)])
    if unknown := wanted.keys() - {built_in.SEED, *built_in.ON_DEMAND}:
        choices = ", ".join(built_in.ON_DEMAND)
        raise InvalidRequestError(
            f"--with takes one of {choices}, and not {', '.join(sorted(unknown))}"
        )
    started = time.monotonic()

    def progress(subject: str, step: str) -> None:
        say(f"[{time.monotonic() - started:4.0f} s] {subject}: {step}")

    builder = AssetBuilder(paths, settings, progress)
    paths.cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    with files.locked(paths.cache / "packages.lock"):
        extras = requirements.missing_for_network() + requirements.missing_for_templates()
        extras += requirements.missing_to_verify()
        extras += requirements.missing_to_build() if templates or update else []
        if packages := list(dict.fromkeys(missing_packages(builder) + extras)):
            progress("system packages", f"installing {', '.join(packages)}")
            programs.install(packages)
    if retry_kvm:
        builder.trial_results.remove(builder.trial_results.folders())
    if update:
        _require_subordinate_ids([built_in.SEED])
        updated = builder.recipes.update(builder.recipes.cache if images_only else builder.images)
        wanted |= dict.fromkeys(name for name in updated if name in built_in.ON_DEMAND)
    wanted |= dict.fromkeys(damage.prepare_repairs(builder, cache_only=images_only))
    if images_only:
        _fill_cache(builder, [name for name in wanted if name != built_in.SEED])
        say(f"ready: the images are in {paths.cache}")
        return
    host = _build_with_best_runtime(builder)
    for name in wanted:
        asyncio.run(host.built_ins.ensure_image(name))
        if host.bases.is_missing(name, shape := host.built_ins.shapes[name]):
            progress("base snapshot", f"booting the {name} template once")
        asyncio.run(host.bases.ensure(name, shape))
    for notice in notices.of_host(host):
        say(notice)
    say(f"ready: {host.runtime.name} on {host.runtime.accelerator}")


def _fill_cache(builder: AssetBuilder, templates: Sequence[str]) -> None:
    """Build all that is the same on any host. No VM starts, and the home is left alone."""
    recipes = builder.recipes
    _require_subordinate_ids(recipes.missing(recipes.cache))
    for name in (*REQUIRED, *templates):
        recipes.get(recipes.cache, name)
    downloads = ArtifactCache(builder.paths.cache / "programs")
    progress = partial(builder.progress, "runtime")
    select.download_all(host_arch(), builder.settings, downloads, progress)


def _require_subordinate_ids(missing_images: list[str]) -> None:
    if "seed" in missing_images and (fix := requirements.subordinate_ids_fix()):
        raise HostError(f"this user lacks subordinate ids to build an image with; fix: {fix}")


def _build_with_best_runtime(builder: AssetBuilder) -> HostAssets:
    runtimes = builder.runtimes
    current = host_assets(replace(builder, settings=runtimes.probing_settings)).runtime
    if warning := runtimes.download_better(current, partial(builder.progress, "runtime")):
        say(warning)
    return builder.build()


def missing_packages(builder: AssetBuilder) -> list[str]:
    building = builder.recipes.missing(builder.images)
    return requirements.missing_to_run(host_arch()) + (
        requirements.missing_to_build() if building else []
    )


def host_assets(builder: AssetBuilder) -> HostAssets:
    """Build what is missing, after naming whatever would make that fail."""
    if packages := missing_packages(builder):
        raise HostError(f"this host lacks {', '.join(packages)}; run `spacebox setup`")
    if obstacle := requirements.jail_obstacle():
        raise HostError("VMs can't be jailed here ({}); fix: {}".format(*obstacle))
    _require_subordinate_ids(builder.recipes.missing(builder.images))
    return builder.build()
