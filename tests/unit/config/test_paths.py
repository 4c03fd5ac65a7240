import errno
import os
import stat
from unittest import mock

import pytest

from spacebox.config.paths import Paths
from tests.support.home import Home


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(("before", "after"), [(None, 0o700), (0o755, 0o700), (0o1777, 0o1777)])
def test_a_home_is_made_private_unless_it_is_a_shared_directory(tmp_path, before, after):
    home = tmp_path / "state/home"
    if before:
        home.mkdir(parents=True)
        home.chmod(before)
    Paths(home, tmp_path).make_home()
    assert mode_of(home) == after


@pytest.mark.parametrize(
    "volume",
    [
        mock.patch("os.geteuid", return_value=os.geteuid() + 1),
        mock.patch("pathlib.Path.chmod", side_effect=OSError(errno.EROFS, "read-only")),
    ],
)
def test_a_volume_that_cannot_be_made_private_still_works(tmp_path, volume):
    tmp_path.chmod(0o775)
    with volume:
        Paths(tmp_path, tmp_path).make_home()
    assert mode_of(tmp_path) == 0o775


@pytest.mark.parametrize("command", ["migrate", "keys ls", "down"])
def test_a_command_makes_an_existing_home_private(tmp_path, command):
    tmp_path.chmod(0o755)
    Home(tmp_path).cli(*command.split())
    assert mode_of(tmp_path) == 0o700
