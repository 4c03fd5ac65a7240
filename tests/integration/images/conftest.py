import os
from pathlib import Path

import pytest

from spacebox.config.settings import Settings
from spacebox.host.isolation import cgroups
from spacebox.host.isolation.jail import Jailer
from tests.support import oci
from tests.support.home import open_files


@pytest.fixture(scope="session")
def jailer():
    oci.installed("sqfs2tar", "squashfs-tools-ng")
    return Jailer(cgroups.discover(), Settings().jail_uid_base)


@pytest.fixture
def work(tmp_path, jailer, monkeypatch):
    """Whatever a test does there must leave no file, process, cgroup or descriptor."""
    started, start = [], Jailer.start

    def recording(self, spec):
        started.append(jail := start(self, spec))
        return jail

    monkeypatch.setattr(Jailer, "start", recording)
    (path := tmp_path / "work").mkdir(mode=0o700)
    yield path
    assert list(path.iterdir()) == []
    assert not [jail for jail in started if jail.monitor.exists() or jail.console.exists()]
    assert not [group for jail in started for group in jail.groups if Path(group).exists()]
    assert not [each for each in open_files(os.getpid()) if str(path) in each]
