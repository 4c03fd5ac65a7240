import subprocess

import pytest

from spacebox.guest.builds import modes
from spacebox.util import file_modes

TEXTS = ("640", "+x", "a=rX", "u+x,go-rwx", "g=u", "u=rw+x,o=", "ug+s,+t", "go+X-w", "o=g,u-s")


@pytest.mark.parametrize("text", TEXTS)
def test_a_mode_means_what_it_does_to_chmod(text, tmp_path):
    file_modes.check(text)
    (tmp_path / "file").touch()
    for path in (tmp_path / "file", tmp_path):
        for before in (0o644, 0o750, 0o400):
            subprocess.run(["chmod", f"{before:05o}", path], check=True)
            subprocess.run(["chmod", text, path], check=True, umask=0)
            after = path.stat().st_mode & 0o7777
            path.chmod(0o700)
            assert modes.apply(text, before, is_directory=path.is_dir()) == after
