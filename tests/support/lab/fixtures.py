import os
import shutil

import pytest

from tests.support.home import eventually, open_files
from tests.support.lab.guest import Guest
from tests.support.lab.world import API_PORT, SETTINGS, Lab


@pytest.fixture(scope="session")
def shared_lab(tmp_path_factory):
    if os.geteuid() != 0:
        pytest.skip("making network namespaces needs root: sudo make test")
    return Lab(tmp_path_factory.mktemp("lab"))


@pytest.fixture
def lab(shared_lab):
    """The test itself runs on the lab's host, so nothing that it starts has a way out."""
    shared_lab.reset()
    with shared_lab.host.entered():
        yield shared_lab


@pytest.fixture(scope="session")
def shared_lab_server(shared_lab, new_home, tmp_path_factory):
    directory = tmp_path_factory.mktemp("lab-server") / "home"
    home = new_home(directory, **SETTINGS, listen=f"0.0.0.0:{API_PORT}", allow_emulation=True)
    shared_lab.configure(home)
    with shared_lab.host.entered():
        home.start()
        home.guest = Guest(home.create())
    yield home
    with shared_lab.host.entered():
        home.delete_all_and_check()
        home.close()
    shutil.rmtree(directory)


@pytest.fixture
def lab_server(lab, shared_lab_server):
    """After each test, the gateway must hold no more than it did before."""
    home = shared_lab_server

    def held():
        # libuv keeps a spare one from its first connection on.
        return len([each for each in open_files(home.gateway.program.pid) if each != "/dev/null"])

    before = held()
    yield home
    home.guest.call("close_all")
    home.guest.allow()
    home.delete_all_and_check(but=[home.guest.box.id])
    eventually(lambda: held() <= before, 20)
    assert "internal" not in [each.reason for each in home.guest.box.network.summary().destinations]


@pytest.fixture
def guest(lab_server):
    """A long-lived guest that starts each test with everything denied."""
    return lab_server.guest


@pytest.fixture
def make_lab_home(lab, make_home):
    def make(environment=None, **settings):
        return lab.configure(make_home(**SETTINGS | settings), **environment or {})

    return make
