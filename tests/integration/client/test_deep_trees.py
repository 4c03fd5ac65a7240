"""Trees that are deeper than Python's recursion limit, or whose paths pass PATH_MAX."""

import io
import tarfile
import uuid

import pytest

from spacebox import ForbiddenError, InvalidRequestError, NotFoundError

DEEP = "d/" * 1100
# 5,025 bytes.
LONG = f"{'n' * 200}/" * 25
MAKE = """
import os, sys
os.chdir(sys.argv[1])
for _ in range(int(sys.argv[2])):
    os.mkdir("d")
    os.chdir("d")
"""


@pytest.fixture
def top(box):
    box.files.mkdir(path := f"/tmp/{uuid.uuid4().hex[:8]}")
    yield path
    box.files.remove(path, recursive=True)
    with pytest.raises(NotFoundError):
        box.files.stat(path)


def archive_with_links(directory):
    """It has no entries for the directories."""
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        file = tarfile.TarInfo(f"{directory}file")
        file.size = 4
        tar.addfile(file, io.BytesIO(b"deep"))
        for name, kind, target in (
            ("hard", tarfile.LNKTYPE, file.name),
            ("soft", tarfile.SYMTYPE, "file"),
        ):
            link = tarfile.TarInfo(directory + name)
            link.type, link.linkname = kind, target
            tar.addfile(link)
    return archive.getvalue()


def test_a_tree_of_1100_levels_is_made_and_removed(box, top):
    box.files.write(f"{top}/{DEEP}file", "deep")
    box.files.remove(f"{top}/d", recursive=True)
    assert box.files.list(top) == []


@pytest.mark.parametrize(
    "below", [pytest.param(DEEP, marks=pytest.mark.slow), LONG], ids=["deep", "long"]
)
def test_a_tree_is_unpacked_listed_watched_moved_and_packed(api, box, top, below):
    url, elsewhere = f"/v1/sandboxes/{box.id}/files", top.replace("/tmp", "/dev/shm")
    query = {"path": f"{top}/tree", "format": "tar"}
    api.put(url, params=query, content=archive_with_links(below)).raise_for_status()

    *_, file, hard, soft = box.files.list(f"{top}/tree", depth=5000)
    assert file.path == f"{top}/tree/{below}file"
    assert (hard.size_bytes, soft.symlink_target) == (4, "file")

    with box.files.watch(top, recursive=True) as watch:
        box.run(["find", top, "-name", "hard", "-delete"]).check()
        event = next(watch)
    assert (event.kind, event.path) == ("removed", hard.path)

    box.files.rename(f"{top}/tree", elsewhere)
    assert box.files.list(top) == []
    packed = api.get(url, params=query | {"path": elsewhere}).raise_for_status().content
    box.files.remove(elsewhere, recursive=True)
    with tarfile.open(fileobj=io.BytesIO(packed)) as tar:
        assert tar.extractfile(f"{below}file").read() == b"deep"
        assert tar.getmember(f"{below}soft").linkname == "file"


def test_a_tree_past_the_limit_is_refused_by_name_and_can_still_be_removed(box, top, tmp_path):
    box.run(["python3", "-c", MAKE.replace('"d"', '"d" * 250'), top, "130"]).check()
    with pytest.raises(InvalidRequestError, match="4096 levels and 30000 bytes"):
        box.files.download(top, tmp_path / "out")
    with pytest.raises(InvalidRequestError, match="4096 levels and 30000 bytes"):
        box.files.watch(top, recursive=True)


def test_a_removal_follows_no_link_and_names_what_it_may_not_remove(box, top):
    box.run(f"cd {top}; mkdir -p a/b kept; touch kept/f; ln -s ../kept a/link").check()
    box.files.write(f"{top}/a/b/roots/f", "", user="root")
    with pytest.raises(ForbiddenError, match=f"{top}/a/b/roots/f: Permission denied"):
        box.files.remove(f"{top}/a", recursive=True)
    box.files.remove(f"{top}/a", recursive=True, user="root")
    assert [each.name for each in box.files.list(top, depth=2)] == ["kept", "f"]
