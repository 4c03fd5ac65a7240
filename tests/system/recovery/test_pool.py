"""The default warm pool: a create never fails for its sake, and it hides no leak from the tests."""

import os
import sys

import pytest

from spacebox import Pools
from tests.support.home import eventually
from tests.support.in_memory import host

pytestmark = pytest.mark.in_memory


def full_pool(home):
    return eventually(lambda: len(pooled := home.settled_pool() or ()) == 2 and pooled)


def test_a_create_takes_a_pooled_vm_and_the_pool_fills_again(server):
    waiting = {jail.program for jail in full_pool(server)}
    box = server.create()
    assert server.jail(box.id).program in waiting
    assert len({jail.program for jail in full_pool(server)} - waiting) == 1


@pytest.mark.skipif(
    os.geteuid() != 0, reason="mounts a disk, so it needs root: sudo make test-storage"
)
def test_a_create_works_where_the_sandboxes_have_a_filesystem_of_their_own(make_home):
    home = make_home()
    home.paths.sandboxes.mkdir(parents=True)
    script = f'mount -t tmpfs -o size=8g own {home.paths.sandboxes} && exec "$@"'
    home.start(["unshare", "--mount", "sh", "-c", script, "-", sys.executable, "-m", host.__name__])
    waiting = full_pool(home)
    with home.create() as box:
        assert box.run("echo hi").stdout == "hi\n"
    assert len([jail for jail in waiting if jail.program]) == 1


def test_the_check_for_leaked_processes_sees_one_beside_the_pools(server, fresh):
    full_pool(server)
    assert server.stray_children() == []
    jail = server.jail(fresh.id)
    (jail.directory / "jail.json").unlink()
    strays = server.stray_children()
    jail.record()
    assert len(strays) == 1


def test_the_count_of_descriptors_follows_sandboxes_and_not_the_pool(make_home):
    home = make_home().start()
    where = {"url": home.url, "token": home.token}
    full_pool(home)
    with_a_pool = home.descriptors()
    Pools.set(0, **where)
    eventually(lambda: not home.pooled)
    assert home.descriptors() == with_a_pool
    home.create()
    assert home.descriptors() > with_a_pool
