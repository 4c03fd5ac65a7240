"""Tars as a guest that lies might send them, unpacked into the test's own directory."""

import io
import os
import tarfile
from tarfile import DIRTYPE, LNKTYPE, REGTYPE, SYMTYPE

import pytest

from spacebox import ConflictError, ForbiddenError, SpaceboxError
from spacebox.client.files.transfer import archive, untar
from spacebox.client.files.transfer.download_limits import DownloadLimits


def entry(name, kind=REGTYPE, linkname="", **fields):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, str(linkname)
    for key, value in fields.items():
        setattr(info, key, value)
    return info.tobuf(tarfile.PAX_FORMAT) + b"x" * (-(-max(info.size, 0) // 512) * 512)


def tar_of(*entries):
    return io.BytesIO(b"".join(entries) + bytes(1024))


def state(root):
    return {
        str(path.relative_to(root)): (path.lstat().st_mode, path.is_file() and path.read_bytes())
        for path in root.rglob("*")
    }


@pytest.fixture
def target(tmp_path):
    """With links that lead out of it, and a file that shares its inode with one outside."""
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/victim").write_text("safe")
    (target := tmp_path / "target").mkdir()
    (target / "mine").write_text("mine")
    (target / "folder").mkdir()
    (target / "to-directory").symlink_to("../outside")
    (target / "to-file").symlink_to("../outside/victim")
    os.link(tmp_path / "outside/victim", target / "twin")
    return target


SPARSE = {"GNU.sparse.map": "0,0", "GNU.sparse.size": "2000"}
REFUSED = {
    "dots": ([entry("a/../../outside/victim")], "leads outside"),
    "through a link": ([entry("l", SYMTYPE, "../../../outside"), entry("l/victim")], "a link"),
    "directory through a link": ([entry("l", SYMTYPE, "."), entry("l/d", DIRTYPE)], "a link"),
    "link over a directory": ([entry("d", DIRTYPE), entry("d", SYMTYPE, "..")], "both"),
    "link over the root": ([entry(".", SYMTYPE, "..")], "both"),
    "hard link to a local file": ([entry("h", LNKTYPE, "twin")], "lacks"),
    "hard link through a local link": ([entry("h", LNKTYPE, "to-directory/victim")], "lacks"),
    "bytes": ([entry("a", size=3000), entry("b", size=3000)], "5,000 bytes"),
    "entries": ([entry("same")] * 200, "150 entries"),
    "implied entries": ([entry("a/" * 100 + "f"), entry("b/" * 100 + "f")], "150 entries"),
    "depth": ([entry("a/" * 129 + "f")], "levels deep"),
    "header": ([entry("a", pax_headers={"comment": "x" * 40_000})], "header is larger"),
    "chained headers": ([entry("h", tarfile.XHDTYPE)] * 2000, "header is larger"),
    "sparse": ([entry("a", pax_headers=SPARSE)], "no sandbox's agent"),
    "negative size": ([entry("a", pax_headers={"size": "-512"})], "broken"),
    "time": ([entry("d", DIRTYPE, pax_headers={"mtime": "nan"})], "broken"),
    "null": ([entry("a", pax_headers={"path": "a\0b"})], "broken"),
    "damage": ([b"?" * 512], "broken"),
    "cut": ([entry("a", size=4000)[:1024]], "broken"),
}


@pytest.mark.parametrize(("entries", "said"), REFUSED.values(), ids=REFUSED)
def test_a_refused_archive_changes_nothing_anywhere(tmp_path, target, entries, said):
    before = state(tmp_path)
    with pytest.raises(SpaceboxError, match=said):
        archive.unpack(tar_of(entry("mine", size=1), *entries), target, DownloadLimits(5000, 150))
    assert state(tmp_path) == before


def test_links_in_the_destination_are_replaced_and_never_followed(tmp_path, target):
    before = state(tmp_path / "outside"), (tmp_path / "outside").stat().st_mode
    names = ("to-directory/victim", "to-file", "twin")
    entries = [entry(name, size=1, mode=0o777) for name in names]
    archive.unpack(tar_of(*entries, entry("to-directory", DIRTYPE, mode=0o700)), target)
    assert (state(tmp_path / "outside"), (tmp_path / "outside").stat().st_mode) == before
    assert [(target / name).read_text() for name in (*names, "mine")] == ["x", "x", "x", "mine"]


@pytest.mark.parametrize("kind", [REGTYPE, SYMTYPE])
def test_a_local_directory_is_not_given_up(target, kind):
    before = state(target)
    with pytest.raises(ConflictError, match="folder is a directory here"):
        archive.unpack(tar_of(entry("a"), entry("folder", kind, "mine")), target)
    assert state(target) == before


def test_modes_and_times_are_kept_but_nothing_special(tmp_path):
    entries = (
        entry(".", DIRTYPE, mode=0o777),
        entry("d", DIRTYPE, mode=0o3555, mtime=1000),
        entry("d/f", mode=0o6711, mtime=2000, uid=4242),
        entry("pipe", tarfile.FIFOTYPE),
        entry("disk", tarfile.BLKTYPE),
    )
    tmp_path.chmod(0o700)
    for _ in range(2):  # The second meets a directory that it may not write to.
        archive.unpack(tar_of(*entries), tmp_path)
    assert state(tmp_path) == {"d": (0o40555, False), "d/f": (0o100711, b"")}
    assert [(tmp_path / name).stat().st_mtime for name in ("d", "d/f")] == [1000, 2000]
    assert (tmp_path / "d/f").stat().st_uid == os.geteuid()
    assert tmp_path.stat().st_mode == 0o40700


@pytest.mark.parametrize("name", [r"..\x", "C:x", "a/D:/x", "f:stream", ".. /x", "a/NUL.txt"])
def test_names_that_mean_more_on_windows_are_refused_there(tmp_path, monkeypatch, name):
    archive.unpack(tar_of(entry(name)), tmp_path / "here")
    monkeypatch.setattr(untar, "_WINDOWS", True)
    archive.unpack(tar_of(entry("console/.nul.txt")), tmp_path / "there")
    with pytest.raises(ForbiddenError, match="Windows"):
        archive.unpack(tar_of(entry(name)), tmp_path / "there")
