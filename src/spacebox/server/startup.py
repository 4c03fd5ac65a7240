"""The steps with which a server starts, alone or in a cluster's role."""

import ctypes
import resource
from pathlib import Path

import structlog

from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.host.disk import spare
from spacebox.model.errors import HostError
from spacebox.node.host_assets import AssetBuilder, HostAssets
from spacebox.server import logs, notices, preparation
from spacebox.util.vault import KEY_BYTES

log = structlog.get_logger()

_M_ARENA_MAX = -8


def configure_process(settings: Settings) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    _share_one_heap()
    logs.configure(settings)


def _share_one_heap() -> None:
    """glibc gives each thread its own, which keeps megabytes of freed buffers from the others."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


def read_key(file: Path | str | None) -> bytes:
    path = Path(str(file)).expanduser()
    if len(key := path.read_bytes().strip()) < KEY_BYTES:
        raise HostError(f"{path} must hold a key of at least {KEY_BYTES} random bytes")
    return key


def host_assets(paths: Paths, settings: Settings, *, for_others: bool) -> HostAssets:
    spare.allocate_in(paths.home)
    builder = AssetBuilder(paths, settings, lambda asset, step: log.info(f"{asset}: {step}"))
    host = preparation.host_assets(builder)
    emulated = not host.runtime.capabilities.hardware_isolation
    if emulated and for_others and not settings.allow_emulation:
        raise HostError(
            f"{notices.emulation(host)} To serve other machines all the same, "
            "set SPACEBOX_ALLOW_EMULATION=true."
        )
    builder.drop_old_images(host.assets)
    return host
