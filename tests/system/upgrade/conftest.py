"""Each release fills a single host and a cluster, which are then upgraded to today's code."""

import json
import os
import secrets
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import e2b
import pytest

from examples.with_private_git import private_git
from tests.integration.api.sessions.helpers import serve
from tests.support import oci
from tests.support.home import SPACEBOX, eventually
from tests.system.upgrade.checks import DAY, PORT, files_holding, listing, states
from tests.system.upgrade.installations import Cluster, SingleHost
from tests.system.upgrade.releases import COMMITS, Release


@pytest.fixture(scope="session", params=COMMITS, ids=lambda commit: commit[:7])
def release(request):
    if os.geteuid() != 0:
        pytest.skip("guests' traffic needs root: sudo make test-upgrade")
    return Release(request.param).install()


@pytest.fixture(scope="session")
def single_host(release, tmp_path_factory):
    yield from _upgraded(SingleHost, release, tmp_path_factory.mktemp("single"))


@pytest.fixture(scope="session")
def cluster(release, tmp_path_factory):
    yield from _upgraded(Cluster, release, tmp_path_factory.mktemp("cluster"))


@pytest.fixture(
    params=[
        pytest.param("single_host", marks=pytest.mark.upgrade),
        pytest.param("cluster", marks=pytest.mark.cluster),
    ]
)
def upgraded(request, release, monkeypatch):
    site = request.getfixturevalue(request.param)
    _point_clients_at(site.server, monkeypatch)
    return site


def _upgraded(kind, release, scratch):
    with private_git(scratch) as variables:
        git = SimpleNamespace(url=variables.pop("GIT_URL"), token=variables.pop("GIT_TOKEN"))
        with kind(scratch / "installation", release, variables) as site:
            site.install()
            site.git, site.canary = git, f"canary{secrets.token_hex(8)}"
            with pytest.MonkeyPatch.context() as patch:
                _point_clients_at(site.server, patch)
                site.made = _populate(site, scratch)
                _populate_through_e2b(site)
            if kind is SingleHost:
                site.backup = site.directory / "backup"
                site.server.cli("backup", site.backup)
            site.before = listing(site.server)
            # Or the search for it afterwards would prove nothing.
            assert site.canary.encode() in site.database_text()
            assert files_holding(site.host.paths.home, site.canary)

            env = site.server.env
            if kind is Cluster:
                env = env | site.server.role_env | {"SPACEBOX_ROLE": "api"}
            early = [*SPACEBOX, "orgs", "ls"]
            site.early_command = subprocess.run(early, env=env, capture_output=True)
            site.stop()
            site.turn_clocks_back(31 * DAY, "state IN ('suspended', 'stopped', 'failed')")
            site.upgrade()

            site.after = listing(site.server)
            if kind is Cluster:
                site.replace_node()
            yield site


def _point_clients_at(server, patch):
    """Before any use of E2B's SDK, which would otherwise call E2B."""
    for name in [*os.environ]:
        if name.startswith("E2B_") or name.lower().endswith("_proxy"):
            patch.delenv(name)
    for name in ("SPACE_API_URL", "E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"):
        patch.setenv(name, server.url)
    for name in ("SPACE_API_TOKEN", "E2B_API_KEY"):
        patch.setenv(name, server.token)


def _populate(site, scratch):
    top = oci.layer(oci.directory("var"), oci.directory("var/tmp", 0o1777))
    image = oci.Image([oci.busybox_layer(), top], {"Env": ["PATH=/bin", "OF_TEMPLATE=busybox"]})
    inputs = {
        "canary": site.canary,
        "archive": str(oci.docker_archive(scratch / "busybox.tar", image)),
        "host": urlsplit(site.git.url).netloc,
        "secret": site.git.token,
        "scratch": str(scratch),
    }
    program = [site.release.python, Path(__file__).with_name("populate.py")]
    printed = subprocess.check_output(program, input=json.dumps(inputs).encode())
    return SimpleNamespace(**json.loads(printed))


def _populate_through_e2b(site):
    def create(name, **options):
        options |= {"envs": {"OF_SANDBOX": f"{site.canary}-{name}"}, "timeout": 3600}
        made = e2b.Sandbox.create("seed", allow_internet_access=False, **options)
        site.made.sandboxes[name] = site.server.connect(made.sandbox_id).id
        return made

    site.e2b = create("e2b")
    serve(site.server.connect(site.e2b.sandbox_id), PORT)
    site.preview_url = site.server.connect(site.e2b.sandbox_id).ports.open(PORT + 1).preview_url
    site.e2b_private = create("e2b-paused", network={"allow_public_traffic": False})
    serve(site.server.connect(site.e2b_private.sandbox_id), PORT)
    site.e2b_private.pause()
    create("e2b-crashed").commands.run("echo e2b-crashed > /var/tmp/disk; sync")
    crashed = site.made.sandboxes["e2b-crashed"]
    site.host.jail(crashed).program.send(signal.SIGKILL)
    eventually(lambda: states(site.server)[crashed] == "failed")
