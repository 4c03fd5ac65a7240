"""The architecture that this host is not, under emulation."""

import asyncio
import platform

import pytest

from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.host import files, programs
from spacebox.host.arch import ARCHES
from spacebox.host.artifact_cache import ArtifactCache
from spacebox.host.isolation import cgroups, netns
from spacebox.host.isolation.jail import Jailer
from spacebox.images import templates
from spacebox.images.assets import Assets
from spacebox.images.debian import Debian, default_suite
from spacebox.images.recipes import SYSTEM, Recipes
from spacebox.model.ids import new_id
from spacebox.model.network.policy import DENY_ALL
from spacebox.model.network.rules import EgressConfig, compile_policy
from spacebox.model.sandbox.commands import Command
from spacebox.model.sandbox.spec import SandboxConfig
from spacebox.node.builds.built_ins import BuiltIns
from spacebox.node.host_assets import HostAssets
from spacebox.node.local import LocalNode
from spacebox.node.sandbox.scratch import ScratchGuests
from spacebox.node.storage.base_snapshots import BaseSnapshots
from spacebox.runtime.microvm.qemu import Qemu
from spacebox.util.vault import EnvVault
from tests.support.home import CACHE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def test_the_other_architecture_restores_and_runs(tmp_path):
    (arch,) = (arch for name, arch in ARCHES.items() if name != platform.machine())
    if programs.find(f"qemu-system-{arch.name}") is None:
        programs.apt_get(["install", "--no-install-recommends", arch.qemu_package])
    settings, cache = Settings(), ArtifactCache(CACHE / "images")
    recipes = Recipes(Debian(default_suite(), arch), cache)
    system = recipes.get(cache, SYSTEM)

    def tools_as_template(folder):  # Installing a foreign system would need a second emulator.
        files.link_or_copy(system / "tools", folder / templates.IMAGE)
        templates.describe(folder, "Python alone", user="root", env={})

    template = ArtifactCache(tmp_path / "made-up").get("python-alone", tools_as_template)
    assets = Assets(system, {"seed": template})
    jailer, obstacle = Jailer(cgroups.discover(), settings.jail_uid_base), netns.obstacle()
    runtime = Qemu(arch, "tcg", jailer, settings, network=not obstacle)
    bases = BaseSnapshots(
        ArtifactCache(tmp_path / "bases"),
        runtime,
        assets,
        ScratchGuests(tmp_path / "bench", settings),
    )
    built_ins = BuiltIns(recipes, cache, bases, {})
    host = HostAssets(arch, assets, runtime, [], False, bases, built_ins, jailer, obstacle)

    async def main():
        sandbox_id = new_id("sbx")
        config = SandboxConfig(template="seed", shape=settings.default_shape)
        async with LocalNode.open(
            Paths(tmp_path, CACHE), host, settings, 1, EnvVault(bytes(32))
        ) as node:
            try:
                egress = EgressConfig(compile_policy(DENY_ALL))
                assert (await node.create(sandbox_id, config, egress)).boot_mode == "snapshot"
                await node.pause(sandbox_id)
                await node.resume(sandbox_id, config)
                processes = await node.processes(sandbox_id)
                code = (
                    "import os; os.write(1, b'%s %d' % (os.uname().machine.encode(), os.getuid()))"
                )
                await processes.start("p", Command(["python3", "-c", code], user="7"), linger=False)
                while not (output := await processes.output("p", "reader", 0)).chunks:
                    assert output.exit is None
                assert output.chunks[0].data.decode() == f"{arch.name} 7"
            finally:
                await node.delete(sandbox_id)

    asyncio.run(main())
