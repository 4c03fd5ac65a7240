import os
import pty
import signal
from contextlib import suppress

import pytest

from spacebox import SpaceboxError
from spacebox.cli.sandbox import cp, run_files

BUILD = """#!/bin/sh -e
mkdir dist
{ pwd; stat -c %U . build.sh; ls; } > dist/report
cp -p build.sh dist/tool
ln -s tool dist/link
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "build.sh").write_text(BUILD)
    (tmp_path / "build.sh").chmod(0o750)
    (tmp_path / ".gitignore").write_text("*.log\ndist\n")
    (tmp_path / "debug.log").touch()
    return tmp_path


def test_a_project_goes_in_and_what_it_builds_comes_out(server, project):
    flags = ["--copy", ".:/app", "--out", "/app/dist:dist"]
    (project / "Makefile").write_text("test:\n\t@./build.sh\n")
    result = server.cli("run", *flags, "--", "make", "test", cwd=project)
    assert (result.stdout, result.stderr) == (b"", b"")
    report = (project / "dist/report").read_text().split()
    assert report == ["/app", "user", "user", "Makefile", "build.sh", "debug.log", "dist"]
    assert (project / "dist/tool").stat().st_mode == 0o100750
    assert os.readlink(project / "dist/link") == "tool"


def test_flags_repeat_and_a_failed_command_still_hands_over_its_files(server, project):
    flags = "--gitignore --copy debug.log:/tmp --copy .:/app --copy .:/second --out-gitignore"
    flags += " --out gone:gone --out dist/report:reports/ --out /second:second --out dist:dist"
    script = "./build.sh; cp /tmp/debug.log /second; cp /tmp/debug.log /second/new; exit 7"
    result = server.cli("run", *flags.split(), "sh", "-c", script, cwd=project, check=False)
    assert result.returncode == 7
    assert result.stderr == b"spacebox: --out gone:gone: /app/gone: No such file or directory\n"
    assert (project / "reports/report").read_text().split()[3:] == ["build.sh", "dist"]
    assert sorted(os.listdir(project / "second")) == [".gitignore", "build.sh", "new"]
    assert (project / "dist/tool").exists()


def test_a_directory_in_place_of_a_file_replaces_none_of_its_neighbours(server, tmp_path):
    (tmp_path / "Makefile").write_text("safe")
    (tmp_path / "logs").mkdir()
    script = "mkdir report; echo changed > report/Makefile; echo said > log"
    flags = ["--out", "report:.", "--out", "log:logs"]
    result = server.cli("run", *flags, "sh", "-c", script, cwd=tmp_path, check=False)
    assert (tmp_path / "Makefile").read_text() == "safe"
    assert (tmp_path / "report/Makefile").exists()
    assert (result.returncode, (tmp_path / "logs/log").read_text()) == (125, "said\n")
    assert b"write logs/" in result.stderr


def test_one_out_cannot_plant_a_link_for_the_next(server, tmp_path):
    (tmp_path / "victim").write_text("safe")
    script = "mkdir d; ln -s ../victim d/f; echo changed > f"
    args = ["run", "--out", "d:out", "--out", "f:out/f", "sh", "-c", script]
    for said in (b"spacebox: --out f:out/f: out/f leads", b"spacebox: out/f leads"):
        result = server.cli(*args, cwd=tmp_path, check=False)
        assert result.returncode == 125
        assert result.stderr.startswith(said)
    assert (tmp_path / "victim").read_text() == "safe"


@pytest.mark.slow
def test_files_come_out_after_a_timeout(server, tmp_path):
    args = ["--timeout", "1", "--out", "f:f", "sh", "-c", "echo half > f; sleep 999"]
    assert server.cli("run", *args, cwd=tmp_path, check=False).returncode == 137
    assert (tmp_path / "f").read_text() == "half\n"


@pytest.mark.slow
@pytest.mark.parametrize("trap", ["exit 130", "echo ignored"])
def test_files_come_out_after_ctrl_c(server, tmp_path, trap):
    script = f"trap '{trap}' INT; echo half > f; echo ready; while :; do sleep 0.1; done"
    with server.spawn("run", "--out", "f:f", "sh", "-c", script, cwd=tmp_path) as cli:
        while cli.stdout.readline():
            cli.send_signal(signal.SIGINT)
        assert cli.wait() == 130
    assert (tmp_path / "f").read_text() == "half\n"


def test_cp_replaces_a_link_that_an_earlier_copy_left(server, box, tmp_path):
    (tmp_path / "victim").write_text("safe")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/planted").symlink_to("../victim")
    box.files.write("planted", "changed")
    server.cli("cp", f"{box.id}:planted", tmp_path / "out")
    assert (tmp_path / "victim").read_text() == "safe"
    assert [(p.name, p.read_text()) for p in (tmp_path / "out").iterdir()] == [
        ("planted", "changed")
    ]


def test_cp_shows_progress_on_a_terminal_and_obeys_its_flags(server, box, project):
    (project / "big").write_bytes(bytes(2**21))
    ours, theirs = pty.openpty()
    args = ["cp", "--gitignore", ".", f"{box.id}:shown"]
    shown = b""
    with server.spawn(*args, cwd=project, stderr=theirs, env=server.env | {"TERM": "xterm"}) as cli:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as screen, suppress(OSError):
            while piece := screen.read(4096):
                shown += piece
    assert cli.returncode == 0
    assert b"copying . in: 2.0 of 2.0 MiB (100%)" in shown
    assert shown.endswith(b"  \r")
    assert [each.name for each in box.files.list("shown")] == [".gitignore", "big", "build.sh"]
    refused = server.cli("cp", "--max-size", "1", f"{box.id}:shown", project / "back", check=False)
    assert refused.returncode == 1
    assert b"more than 1,048,576 bytes" in refused.stderr


@pytest.mark.parametrize(
    ("parse", "flag", "said"),
    [
        (run_files.copies_from, ".", "write LOCAL:GUEST"),
        (run_files.copies_from, ".:", "write LOCAL:GUEST"),
        (run_files.copies_from, r"C:\src", "write LOCAL:GUEST"),
        (run_files.copies_from, "gone:/app", "there is no gone here"),
        (run_files.outs_from, "/app/dist", "write GUEST:LOCAL"),
        (run_files.outs_from, r"C:\dist", "write GUEST:LOCAL"),
        (run_files.outs_from, "/app/dist:build.sh/dist", "build.sh is not a directory"),
    ],
)
def test_a_bad_flag_is_explained(project, monkeypatch, parse, flag, said):
    monkeypatch.chdir(project)
    monkeypatch.setattr(cp, "_WINDOWS", True)
    with pytest.raises(SpaceboxError, match=said):
        parse([flag])


def test_a_drive_letter_belongs_to_the_local_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / r"C:\src").mkdir()
    assert cp.remote_sides("c:/src", "./a:b") == [("c", "/src"), None]
    assert cp.remote_sides("12:30.log", "sbx_1:") == [None, ("sbx_1", ".")]
    long_id = f"sbx-00000000-0000-7000-8000-000000000000-{'a' * 16}"
    assert cp.remote_sides("12:30.log", f"{long_id}:") == [None, (long_id, ".")]
    monkeypatch.setattr(cp, "_WINDOWS", True)
    assert cp.remote_sides("c:/src", "mine:/app") == [None, ("mine", "/app")]
    assert run_files.copies_from([r"C:\src:/app"])[0][:2] == (r"C:\src", "/app")
    assert run_files.outs_from([r"/app:C:\src"])[0][:2] == (r"C:\src", "/app")


def test_cp_takes_a_name(server, tmp_path):
    box = server.create(name="mine")
    (tmp_path / "f").write_text("content")
    server.cli("cp", tmp_path / "f", "mine:/new/f")
    assert box.files.read_text("/new/f") == "content"
