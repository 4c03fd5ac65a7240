from pathlib import Path

import pytest

from spacebox.host import files
from tests.support.home import Home


@pytest.fixture
def file(tmp_path):
    yield tmp_path / "backup"
    (tmp_path / "backup").unlink(missing_ok=True)


@pytest.fixture
def twin(tmp_path):
    """A home to restore into. The original's cgroups bear the same ids, so ours are noted."""
    home = Home(tmp_path / "twin")
    yield home
    if home.process:
        jails = [jail for each in home.sandboxes() if (jail := home.jail(each.id))]
        home.cli("down")
        home.process.wait()
        assert not [group for jail in jails for group in jail.groups if Path(group).exists()]
        assert "Traceback" not in home.log, home.log
    files.remove_tree(home.paths.home)
