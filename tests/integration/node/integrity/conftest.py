import pytest

from spacebox.host import files
from tests.support.in_memory import host
from tests.support.in_memory.home import InMemoryHome


@pytest.fixture
def home(tmp_path):
    """On the in-memory runtime, with a cache that nobody else uses. It has yet to be started."""
    (cache := tmp_path / "cache").mkdir()
    home = InMemoryHome(host.make_cache(cache), tmp_path / "home", warm_pool_size=0)
    yield home
    try:
        if home.process and home.process.poll() is None:
            home.delete_all_and_check()
    finally:
        home.close()
        files.remove_tree(home.paths.home)
