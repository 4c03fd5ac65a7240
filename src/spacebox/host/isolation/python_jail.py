"""Runs our own Python in a jail that sees its libraries and spacebox's code, but not the home."""

import importlib.util
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from spacebox.host.isolation.cgroups import JailLimits
from spacebox.host.isolation.jail import LIBRARIES, JailSpec

_START = "import sys; sys.path += sys.argv[1:]; from {module} import main; main()"


def jail_spec(
    name: str, directory: Path, module: str, limits: JailLimits, libraries: Sequence[str] = ()
) -> JailSpec:
    """Describe a jail that runs `main` of `module`, which may import `libraries`."""
    python = Path(sys.executable).resolve()
    own = [python, Path(sysconfig.get_path("stdlib")), Path(sys.base_prefix, "lib")]
    private = [path for path in own if not any(map(path.is_relative_to, LIBRARIES))]
    specs = filter(None, map(importlib.util.find_spec, libraries))
    sites = {Path(str(s.origin)).parents[1 if s.submodule_search_locations else 0] for s in specs}
    site_mounts = {f"/python/{n}": site for n, site in enumerate(sorted(sites))}
    return JailSpec(
        name,
        directory,
        [str(python), "-I", "-S", "-B", "-c", _START.format(module=module), "/code", *site_mounts],
        limits,
        read_only={
            **{str(path): path for path in sorted(private) if path.exists()},
            **site_mounts,
            "/code/spacebox": Path(__file__).parents[2],
        },
        proc=True,
        system=LIBRARIES,
        devices=[Path("/dev/null"), Path("/dev/urandom")],
    )
