import pytest

from tests.support.home import Home


@pytest.fixture(autouse=True)
def new_processes(monkeypatch):
    """Here each command starts as a user's does, so that it must import all that it needs."""
    monkeypatch.setattr(Home, "forks", False)
