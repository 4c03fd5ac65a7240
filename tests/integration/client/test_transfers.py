import asyncio
import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from spacebox import AsyncSandbox, ConflictError, ForbiddenError, InvalidRequestError, NotFoundError


@pytest.mark.parametrize("name", ["🙂.txt", "文件 名", "a&b=c#d?%41+", "-rf", "quote'\""])
def test_any_name_round_trips(box, name):
    box.files.write(f"names/{name}", name)
    assert box.files.read_text(f"names/{name}") == name
    assert name in [entry.name for entry in box.files.list("names")]
    assert box.run(["cat", f"./names/{name}"]).stdout == name


def test_a_name_that_is_not_utf8_does_not_break_a_listing(box):
    box.run(r"mkdir odd; touch odd/$(printf 'a\377b')").check()
    assert [entry.name for entry in box.files.list("odd")] == ["a?b"]


def test_only_the_start_of_a_file_is_read_if_a_length_is_given(box):
    box.files.write("start", data := os.urandom(700_000))
    for length in (0, 5, 600_001, len(data), len(data) + 1):
        assert box.files.read_bytes("start", length=length) == data[:length]
    with pytest.raises(NotFoundError):
        box.files.read_bytes("missing", length=0)
    with pytest.raises(InvalidRequestError, match="length"):
        box.files.read_bytes("start", length=-1)


@pytest.mark.slow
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


def test_a_file_keeps_its_mode_but_opens_up_no_local_one(box, tmp_path):
    box.run("echo x > tool; chmod 4555 tool; ln -sf tool to-tool").check()
    (tmp_path / "old").touch(0o600)
    for source, name in (("tool", "new"), ("to-tool", "linked"), ("tool", "old")):
        box.files.download(source, tmp_path / name)
    modes = {path.name: path.lstat().st_mode for path in tmp_path.iterdir()}
    assert modes == {"new": 0o100555, "linked": 0o100555, "old": 0o100700}


def test_a_new_directory_in_a_place_of_roots_becomes_the_users(fresh, tmp_path):
    (tmp_path / "f").write_text("x")
    fresh.files.upload(tmp_path, "/srv/a/b")
    fresh.files.upload(tmp_path / "f", "/conf/f", user="nobody")
    owners = fresh.run("stat -c %U:%a /srv /srv/a /srv/a/b /conf; ls -A /srv").stdout.split()
    assert owners == ["root:755", "user:755", "user:755", "nobody:755", "a"]
    # Nothing that exists changes hands, and no link of the user's steers root.
    fresh.run("ln -s /etc planted").check()
    for path in ("/etc", "/home/user/planted/new", "/root/new"):
        with pytest.raises(ForbiddenError):
            fresh.files.upload(tmp_path, path)
    assert fresh.run("ls -d /etc/f /etc/new /root/new", user="root").stdout == ""


def test_write_and_mkdir_make_directories_as_upload_does(api, fresh):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: fresh.files.write(f"/app/{name}", "x"), ("a", "b", "c/d")))
    fresh.files.mkdir("/workspace", parents=False)
    batch = {"entries": [{"path": "/opt/batch/f", "data_base64": ""}], "parents": True}
    api.post(f"/v1/sandboxes/{fresh.id}/files:write_batch", json=batch).raise_for_status()
    owners = fresh.run("stat -c %U /app /app/a /app/b /app/c/d /workspace /opt/batch/f")
    assert owners.stdout.split() == ["user"] * 6
    for path in ("/main.py", "/etc/passwd", "/root/new/f"):
        with pytest.raises(ForbiddenError):
            fresh.files.write(path, "x")


def test_progress_rises_to_the_total_in_both_directions(server, box, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/big").write_bytes(bytes(size := 3 * 2**20 + 1))
    calls = []

    async def note(done, total):
        calls.append((done, total))

    async def transfer():
        files = (await AsyncSandbox.connect(box.id, url=server.url, token=server.token)).files
        for call, source, target, known in (
            (files.upload, tmp_path / "in", "metered", True),
            (files.upload, tmp_path / "in/big", "metered/big", True),
            (files.download, "metered/big", tmp_path / "big", True),
            (files.download, "metered", tmp_path / "out", False),
        ):
            calls.clear()
            await call(source, target, on_progress=note)
            counts, end = [done for done, _ in calls], calls[-1][0]
            assert counts == sorted(counts)
            assert len(set(counts)) > 2
            assert calls[0] == (0, end if known else None)
            assert size <= end == calls[-1][1] < size + 20_000

    asyncio.run(transfer())


@pytest.mark.parametrize(
    ("path", "limit"), [("many", "max_bytes"), ("many/a", "max_bytes"), ("many", "max_entries")]
)
def test_a_download_over_its_limit_leaves_nothing(box, tmp_path, path, limit):
    box.run("mkdir -p many; echo four > many/a; touch many/b many/c").check()
    with pytest.raises(ForbiddenError, match=limit):
        box.files.download(path, tmp_path / "out", **{limit: 2})
    assert list(tmp_path.iterdir()) == []


def test_a_directory_does_not_replace_a_local_file(box, tmp_path):
    (tmp_path / "f").write_text("mine")
    with pytest.raises(ConflictError, match="is a directory"):
        box.files.download("/etc/apt", tmp_path / "f")
    assert (tmp_path / "f").read_text() == "mine"
