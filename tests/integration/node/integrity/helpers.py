"""Ways to damage a file. It must be a test's own: the cache's files are shared by hard links."""

import json
import os

import pytest

from spacebox.host import files
from spacebox.host.checksums import checksum_cache
from tests.integration.server.reading import metrics
from tests.support.home import CACHE


def flip(path, offset=1, *, keep_times=False):
    before = _own(path)
    with path.open("r+b", 0) as file:
        (byte,) = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte ^ 1]), offset)
    path.chmod(before.st_mode)
    if keep_times:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(path):
    before = _own(path)
    os.truncate(path, before.st_size // 2)
    path.chmod(before.st_mode)


def rot(path, cache):
    """As a failing disk would: a byte changes, and `stat` shows nothing of it.

    Nobody can set a ctime, so the note of the file's last reading is given the new one.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checksum_cache, "directory", lambda: cache / "verified")
        with checksum_cache.metadata_change(path):
            flip(path, keep_times=True)


def _own(path):
    assert not [each for each in CACHE.glob("*/*/*") if each.exists() and each.samefile(path)]
    before = path.stat()
    path.chmod(0o600)
    return before


def bytes_read(home):
    return metrics(home)("checksum_read_bytes_total")


def doctor(home):
    """What it says of checksums, if that is a failure."""
    result = home.cli("doctor", "--json", check=False)
    checks = [each for each in json.loads(result.stdout) if each["name"] == "checksums"]
    failures = [f"{each['detail']} ({each['fix']})" for each in checks if each["status"] == "fail"]
    assert checks
    assert result.returncode == 1 or not failures
    return "\n".join(failures)


def one(directory, pattern):
    (found,) = directory.glob(pattern)
    return found


def damage_only_here(path):
    """Its other names keep the sound file."""
    files.copy_sparse(path, copy := path.with_name("copy"))
    copy.replace(path)
    flip(path)
