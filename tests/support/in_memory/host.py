"""spacebox, on a host that has the in-memory runtime, blank images and no gateway."""

import os
import time

from spacebox.cli import main as cli
from spacebox.config.paths import Paths
from spacebox.host.isolation import netns
from spacebox.host.setup import requirements
from spacebox.images import templates
from spacebox.images.recipes import FETCHED_AT, SYSTEM, Recipes
from spacebox.node import local
from spacebox.node.sandbox import pools
from spacebox.runtime.select import Candidates, Choice
from tests.support.in_memory.runtime import LAYOUT, NAME, InMemoryRuntime, link_program

# With this variable set, the runtime declares that it has no base snapshots.
NO_BASE_SNAPSHOTS = "IN_MEMORY_WITHOUT_BASE_SNAPSHOTS"
_OWNER = "owner"


def make_cache(directory):
    """Homes share it. Their guests end when this process does."""
    link_program(directory)
    (directory / _OWNER).write_text(str(os.getpid()))
    return directory


def is_wanted():
    """Whether this process was given a cache from `make_cache`."""
    return (Paths.from_environment(os.environ).cache / _OWNER).exists()


def install():
    """For the rest of this process. All else in a server is the real code."""
    # Only a cache from `make_cache` has this file, so no blank image gets into a real one.
    cache = Paths.from_environment(os.environ).cache
    runtime = InMemoryRuntime(
        cache / NAME,
        int((cache / _OWNER).read_text()),
        base_snapshots=NO_BASE_SNAPSHOTS not in os.environ,
    )
    for owner, name, replacement in (
        (
            Candidates,
            "choose",
            lambda *_: Choice(runtime, ["this is a test"]),
        ),
        (Recipes, "_build", _build_blank),
        (Recipes, "_build_part", lambda *_: None),
        (local, "GatewayProcess", lambda *_: None),
        (pools, "_has_a_free_cpu", lambda: True),
        (netns, "obstacle", lambda: None),
        (requirements, "jail_obstacle", lambda: None),
    ):
        assert hasattr(owner, name), f"{owner} has no {name} to replace"
        setattr(owner, name, replacement)


def _build_blank(_recipes, name, _target, folder):
    for file in LAYOUT.system if name == SYSTEM else (templates.IMAGE,):
        (folder / file).write_text(f"a blank {file} of {name}\n")
    if name == SYSTEM:
        (folder / FETCHED_AT).write_text(str(time.time()))
    else:
        templates.describe(folder, f"a blank {name}", user="user", env={"LANG": "C.UTF-8"})


def main():
    install()
    cli.main()


if __name__ == "__main__":
    main()
