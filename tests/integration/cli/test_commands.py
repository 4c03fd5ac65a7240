import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support.home import REPOSITORY, eventually


def test_run_behaves_in_a_pipeline(server):
    data = os.urandom(300_000)
    result = server.cli(
        "run", "--", "sh", "-c", "cat; echo no >&2; exit 9", input=data, check=False
    )
    assert (result.stdout, result.stderr, result.returncode) == (data, b"no\n", 9)
    assert len(server.sandboxes()) == 1


@pytest.mark.parametrize(
    ("args", "code", "said"),
    [
        (["{id}", "no-such-program"], 127, "no-such-program: command not found"),
        (["{id}", "/etc/passwd"], 126, "Permission denied"),
        (["-w", "/gone", "{id}", "true"], 125, "/gone"),
        (["--timeout", "0.5", "{id}", "--", "sleep", "99"], 137, "timed out"),
        (["sbx_1", "true"], 125, "sandbox_id must be"),
    ],
)
def test_exec_explains_a_failure(server, box, args, code, said):
    result = server.cli("exec", *(arg.format(id=box.id) for arg in args), check=False)
    assert result.returncode == code
    assert said in result.stderr.decode()


def test_options_after_the_command_are_the_commands(server, box):
    result = server.cli("exec", "-e", "A=b c", "-u", "root", box.id, "sh", "-c", "echo $A $USER")
    assert result.stdout == b"b c root\n"


def test_ctrl_c_reaches_the_command(server, box):
    script = "trap 'echo caught; exit 130' INT; echo ready; sleep 999 & wait"
    with server.spawn("exec", box.id, "sh", "-c", script) as cli:
        assert cli.stdout.readline() == b"ready\n"
        cli.send_signal(signal.SIGINT)
        assert (cli.stdout.read(), cli.wait()) == (b"caught\n", 130)


def test_a_second_ctrl_c_ends_a_command_that_ignores_the_first(server, fresh):
    script = "trap 'echo ignored' INT; echo ready; while :; do sleep 0.1; done"
    with server.spawn("exec", fresh.id, "sh", "-c", script) as cli:
        for expected in (b"ready\n", b"ignored\n"):
            assert cli.stdout.readline() == expected
            cli.send_signal(signal.SIGINT)
        assert cli.wait() == 130
    assert fresh.run(["pgrep", "-x", "sh"]).stdout == ""


def test_a_closed_pipe_ends_the_run(server):
    with server.spawn("run", "yes", stderr=subprocess.PIPE) as cli:
        assert cli.stdout.readline() == b"y\n"
        cli.stdout.close()
        assert (cli.stderr.read(), cli.wait()) == (b"", 141)
    assert len(server.sandboxes()) == 1


def test_a_killed_run_leaves_no_sandbox(server):
    with server.spawn("run", "sh", "-c", "sleep 7; echo held; sleep 999") as cli:
        assert cli.stdout.readline() == b"held\n"  # Longer than the grace, while we live.
        cli.kill()
    eventually(lambda: len(server.sandboxes()) == 1)


def test_a_sandboxs_life(server):
    sandbox_id = server.cli("create", "--name", "\x1b[2Jmine").stdout.decode().strip()

    def state():
        listed = json.loads(server.cli("ls", "--json").stdout)
        return {each["id"]: each["state"] for each in listed}.get(sandbox_id)

    table = server.cli("ls").stdout
    assert b"\\x1b[2Jmine" in table
    assert b"\x1b" not in table
    for verb, expected in (("pause", "paused"), ("wake", "running"), ("rm", None)):
        server.cli(verb, sandbox_id)
        assert state() == expected
    assert b"no such sandbox" in server.cli("rm", sandbox_id, check=False).stderr


def test_cp_in_and_out(server, fresh, tmp_path):
    (tmp_path / "dir").mkdir()
    (tmp_path / "dir/f").write_text("content")
    server.cli("cp", tmp_path / "dir", f"{fresh.id}:/tmp")
    server.cli("cp", f"{tmp_path}/dir/.", f"{fresh.id}:")
    server.cli("cp", tmp_path / "dir/f", f"{fresh.id}:renamed")
    assert fresh.run("cat /tmp/dir/f f renamed").stdout == "content" * 3
    server.cli("cp", f"{fresh.id}:/tmp/dir", tmp_path / "back")
    server.cli("cp", f"{fresh.id}:renamed", tmp_path / "back")
    assert sorted(path.name for path in (tmp_path / "back").iterdir()) == ["f", "renamed"]
    missing = server.cli("cp", tmp_path / "gone", f"{fresh.id}:", check=False)
    assert b"gone: No such file" in missing.stderr


def test_env_points_a_client_with_no_home_at_the_server(server, box, tmp_path):
    exports = server.cli("env").stdout.decode()
    assert f"export SPACE_DATA_PLANE_URL={server.url}" in exports
    script = f"{exports}\nSPACEBOX_HOME={tmp_path}/none {sys.executable} -m spacebox ls -q"
    assert subprocess.check_output(["sh", "-c", script], text=True) == f"{box.id}\n"
    assert not (tmp_path / "none").exists()


def test_the_demo(server):
    demo = [sys.executable, REPOSITORY / "examples/demo.py"]
    printed = subprocess.check_output(demo, env=server.env, text=True)
    assert "snapshot boot" in printed
    assert "line 3 of 3" in printed
    assert printed.splitlines()[-1].startswith("delete")
