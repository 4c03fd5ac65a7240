"""The jail's filter by itself, and serving without root."""

import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from spacebox.host import files
from spacebox.host.isolation import seccomp
from tests.support.home import environment, view_for_a_plain_user

root_only = pytest.mark.skipif(os.geteuid() != 0, reason="needs root: sudo make test")


@pytest.mark.parametrize(
    "attempt",
    [
        "socket.socket(socket.AF_INET)",
        "os.fork()",
        "os.setsid()",
        "os.kill(os.getpid(), 0)",
        "os.chmod('/proc/self/fd/1', 0o600)",
    ],
)
def test_the_filter_refuses(attempt, tmp_path):
    (tmp_path / "filter").write_bytes(seccomp.compiled_filter())
    code = (
        f"import os, socket; socket.socket(socket.AF_UNIX); print('allowed', flush=True); {attempt}"
    )
    with (tmp_path / "filter").open("rb") as rules:
        jail = ["bwrap", "--ro-bind", "/", "/", "--unshare-net", "--seccomp", "0"]
        result = subprocess.run(
            [*jail, sys.executable, "-c", code], stdin=rules, capture_output=True
        )
    assert result.stdout == b"allowed\n"
    assert b"Function not implemented" in result.stderr


@root_only
def test_a_plain_user_can_serve_and_doctor_names_what_they_lack(server):
    """As a plain user the whole suite shows this; as root, this test does."""
    nobody = 65534

    def copy(source, target):
        files.copy_sparse(Path(source), Path(target))

    top = Path(tempfile.mkdtemp(dir="/var/tmp"))
    for artifacts in ("images", "bases"):
        shutil.copytree(
            server.paths.home / artifacts, top / "cache" / artifacts, copy_function=copy
        )
    for path in (top, *top.rglob("*")):
        os.chown(path, nobody, nobody)
    view = view_for_a_plain_user()
    script = """
        trap '"$0" -m spacebox down' EXIT
        "$0" -m spacebox doctor
        "$0" -m spacebox run -- sh -c 'echo "hello from $(id -un)"'
    """
    user = [
        "setpriv",
        f"--reuid={nobody}",
        f"--regid={nobody}",
        "--clear-groups",
        "--inh-caps=-all",
    ]
    try:
        result = subprocess.run(
            [*view, *user, "sh", "-ec", textwrap.dedent(script), sys.executable],
            env=environment(top / "home", cache=top / "cache", accelerator="tcg"),
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
    finally:
        shutil.rmtree(top)
    assert "hello from user" in result.stdout, result.stderr
    assert "no limits on cpu, memory, pids" in result.stdout
    assert "VMMs share this user's uid" in result.stdout
