"""Builds the private server's environment, without the settings that reach real services."""

import json
import re
from collections.abc import Mapping

from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.verify.lab.world import RESOLVER
from spacebox.verify.report import Override

# This is a pattern so that new settings that name a service or a key are withheld too.
_WITHHELD = re.compile(r"role|node_name|cluster_.*|.*_(url|file|listen|token|key|password)")
_INHERITED_VARIABLES = ("PATH", "HOME", "LANG", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME")
_SANDBOXES_AT_ONCE = 2
_NO_TIMERS = "no timer may end a sandbox during a check"
_LAB_SETTINGS: dict[str, tuple[object, str]] = {
    "listen": ("127.0.0.1:8081", "loopback, in the lab's namespace"),
    "egress_resolvers": ([RESOLVER], "the lab's recording resolver"),
    "log_level": ("info", "all that can be logged is searched"),
    "log_file_mib": (1024, "none of the log is rotated away"),
    "warm_pool_size": (0, "no idle VMs beside the installation's own"),
    "default_idle_timeout_seconds": (0, _NO_TIMERS),
    "default_max_lifetime_seconds": (0, _NO_TIMERS),
    "default_suspended_expiry_seconds": (0, _NO_TIMERS),
}


def private_environment(
    settings: Settings, environ: Mapping[str, str], paths: Paths
) -> tuple[dict[str, str], list[Override]]:
    explicit = settings.model_dump(mode="json", exclude_unset=True)
    changed = dict(_LAB_SETTINGS)
    if settings.max_sandboxes < _SANDBOXES_AT_ONCE:
        changed["max_sandboxes"] = _SANDBOXES_AT_ONCE, "some checks need a neighbour"
    withheld = sorted(filter(_WITHHELD.fullmatch, explicit))
    withheld += sorted(name for name in environ if name.upper() in ("HTTPS_PROXY", "NO_PROXY"))
    overrides = [
        Override("home, cache", "a scratch folder, with a database and keys of its own"),
        *(Override(name, f"{_text(value)}: {why}") for name, (value, why) in changed.items()),
        Override("SSL_CERT_FILE", "the lab's own CA"),
        *(Override(name, "withheld: it leads to the real installation") for name in withheld),
    ]
    values = {k: v for k, v in explicit.items() if k not in withheld and v is not None}
    values |= {name: value for name, (value, _) in changed.items()}
    values |= {"home": str(paths.home), "cache": str(paths.cache)}
    environment = {name: environ[name] for name in _INHERITED_VARIABLES if name in environ}
    return environment | {f"SPACEBOX_{k.upper()}": _text(v) for k, v in values.items()}, overrides


def summary(settings: Settings) -> str:
    """List the settings that were set, so that a report shows which configuration it tested."""
    explicit = settings.model_dump(mode="json", exclude_unset=True)
    shown = (f"{k}={_text(v)}" for k, v in sorted(explicit.items()) if not _WITHHELD.fullmatch(k))
    return " ".join(shown) or "the defaults"


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
