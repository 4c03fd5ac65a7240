import shutil
import signal
from contextlib import closing
from functools import partial

import pytest

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.lab.fixtures"]

from tests.support import Home, eventually  # noqa: E402

# A shell's background job ignores Ctrl-C, and the programs that we test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--expect-runtime", help="fail unless sandboxes run on RUNTIME/ACCELERATOR")
    parser.addoption(
        "--remote-node", action="store_true", help="serve from a replica and a node, on PostgreSQL"
    )


@pytest.fixture(scope="session")
def new_home(request, tmp_path_factory):
    if not request.config.getoption("remote_node"):
        yield Home
        return
    from tests.cluster.remote import RemoteHome, Services

    with closing(Services(tmp_path_factory.mktemp("services"))) as services:
        yield partial(RemoteHome, services)


@pytest.fixture(scope="session")
def shared_server(new_home, tmp_path_factory):
    """One server and one long-lived sandbox, for the tests that harm neither."""
    home = new_home(tmp_path_factory.mktemp("shared") / "home").start()
    home.resident = home.create()
    home.resident.run("true").check()
    yield home
    home.delete_all_and_check()
    home.close()
    shutil.rmtree(home.paths.home)


@pytest.fixture
def server(shared_server):
    """The shared server. A test's sandboxes are deleted after it, and must leave no trace."""
    before = len(shared_server.descriptors())
    yield shared_server
    shared_server.delete_all_and_check(but=[shared_server.resident.id])
    eventually(lambda: len(shared_server.descriptors()) <= before, 20)


@pytest.fixture
def api(server):
    with server.http() as client:
        yield client


@pytest.fixture
def box(server):
    """The long-lived sandbox."""
    return server.resident


@pytest.fixture
def fresh(server):
    return server.create()


@pytest.fixture
def make_home(new_home, tmp_path):
    """Homes of a test's own, for other settings or for killing the server."""
    homes = []

    def make(**settings):
        homes.append(new_home(tmp_path / f"home{len(homes)}", **settings))
        return homes[-1]

    yield make
    for home in homes:
        try:
            if home.process and home.process.poll() is None:
                home.delete_all_and_check()
        finally:
            home.close()
            shutil.rmtree(home.paths.home)
