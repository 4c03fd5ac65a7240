import hashlib
import os
import time

import pytest

from spacebox import NotFoundError


@pytest.mark.parametrize("name", ["🙂.txt", "文件 名", "a&b=c#d?%41+", "-rf", "quote'\""])
def test_any_name_round_trips(box, name):
    box.files.write(f"names/{name}", name)
    assert box.files.read_text(f"names/{name}") == name
    assert name in [entry.name for entry in box.files.list("names")]
    assert box.run(["cat", f"./names/{name}"]).stdout == name


def test_a_name_that_is_not_utf8_does_not_break_a_listing(box):
    box.run(r"mkdir odd; touch odd/$(printf 'a\377b')").check()
    assert [entry.name for entry in box.files.list("odd")] == ["a?b"]


def test_a_file_larger_than_the_guests_memory_round_trips(server):
    box = server.create(memory_mib=128)
    block, sent = os.urandom(2**20), hashlib.md5()

    def blocks():
        for n in range(160):
            sent.update(piece := n.to_bytes(4) + block)
            yield piece

    box.files.write("big", blocks())
    received = hashlib.md5()
    for piece in box.files.stream("big"):
        received.update(piece)
    assert received.digest() == sent.digest()


def test_a_slow_upload_outlasts_the_agents_timeout(make_home):
    box = make_home(agent_timeout_seconds=3).start().create()

    def trickle():
        for _ in range(8):
            time.sleep(0.5)
            yield b"x"

    assert box.files.write("slow", trickle()) == 8


def test_a_directory_goes_in_and_comes_out_the_same(box, tmp_path):
    source = tmp_path / "source"
    (source / "empty").mkdir(parents=True)
    (source / "run.sh").write_text("#!/bin/sh\necho ran\n")
    (source / "run.sh").chmod(0o755)
    (source / "link").symlink_to("run.sh")
    os.link(source / "run.sh", source / "twin")
    box.files.upload(source, "project")
    assert box.run("./project/link; stat -c %U project/twin").stdout == "ran\nuser\n"
    box.files.download("project", tmp_path / "copy")

    def describe(root):
        return {p.name: (p.lstat().st_mode, p.lstat().st_nlink) for p in root.iterdir()}

    assert describe(tmp_path / "copy") == describe(source)


def test_a_failed_download_leaves_the_local_file(box, tmp_path):
    (tmp_path / "f").write_text("mine")
    with pytest.raises(NotFoundError):
        box.files.download("/missing", tmp_path / "f")
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("f", "mine")]


def test_a_download_follows_a_local_link_and_keeps_a_private_file_private(box, tmp_path):
    box.files.write("private", "secret", mode=0o600)
    box.files.download("private", tmp_path / "copy")
    assert (tmp_path / "copy").stat().st_mode & 0o777 == 0o600
    (tmp_path / "link").symlink_to("target")
    box.files.download("private", tmp_path / "link")
    assert (tmp_path / "target").read_text() == "secret"
