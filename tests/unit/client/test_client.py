import io
import subprocess
import sys
import tarfile

import pytest

import spacebox
from spacebox.client.files.transfer import archive
from spacebox.client.transport import sse


def tar_of(*members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, kind, link in members:
            info = tarfile.TarInfo(name)
            info.type, info.linkname, info.mode = kind, link, 0o4755
            tar.addfile(info, io.BytesIO())
    buffer.seek(0)
    return buffer


@pytest.mark.parametrize(
    "members",
    [
        [("../outside/victim", tarfile.REGTYPE, "")],
        [("{outside}/victim", tarfile.REGTYPE, "")],
        [("link", tarfile.SYMTYPE, "{outside}"), ("link/victim", tarfile.REGTYPE, "")],
        [("hard", tarfile.LNKTYPE, "../outside/victim")],
        [("link", tarfile.SYMTYPE, "{outside}"), ("hard", tarfile.LNKTYPE, "link/victim")],
    ],
)
def test_an_archive_cannot_reach_outside_its_target(tmp_path, members):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "victim").write_text("safe")
    filled = [(n.format(outside=outside), k, t.format(outside=outside)) for n, k, t in members]
    with pytest.raises(spacebox.ForbiddenError):
        archive.unpack(tar_of(*filled), tmp_path / "target")
    assert (outside / "victim").read_text() == "safe"


def test_a_file_replaces_a_link_and_loses_its_setuid_bit(tmp_path):
    (tmp_path / "victim").write_text("safe")
    members = [("x", tarfile.SYMTYPE, "../victim"), ("x", tarfile.REGTYPE, "")]
    archive.unpack(tar_of(*members, ("device", tarfile.CHRTYPE, "")), tmp_path / "target")
    assert (tmp_path / "victim").read_text() == "safe"
    assert (tmp_path / "target/x").lstat().st_mode == 0o100755
    assert not (tmp_path / "target/device").exists()


def test_events_are_parsed_whole_at_any_split():
    stream = (
        b': hi\n\nid: 7\r\nevent: a\r\ndata: {"n": 1}\r\n\r\ndata: {"n": 2}\n\nid: 9\ndata: {"n"'
    )
    for cut in range(len(stream)):
        parser = sse.Parser()
        parsed = parser.feed(stream[:cut]) + parser.feed(stream[cut:])
        assert parsed == [("7", {"n": 1}), (None, {"n": 2})]


@pytest.mark.parametrize("name", ["Sandbox", "Process", "Files"])
def test_the_sync_sdk_has_every_method_of_the_async_one(name):
    def public(kind):
        return {each for each in dir(kind) if not each.startswith("_")} - {"info", "lossless"}

    assert public(getattr(spacebox, name)) == public(getattr(spacebox, f"Async{name}"))


def test_the_sdk_loads_none_of_the_server():
    code = "import sys; from spacebox import *; Sandbox; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"fastapi", "sqlalchemy", "pydantic", "spacebox.host"}
