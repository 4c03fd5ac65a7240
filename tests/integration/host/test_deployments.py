"""The files in deploy/ for one host, each before the program that judges its kind."""

import os
import shutil
import socket
import subprocess
import sys

import pytest

from spacebox.client.transport import local
from spacebox.host import programs as host_programs
from tests.integration.host import programs
from tests.support.home import REPOSITORY


def test_systemd_finds_no_fault_in_the_units(tmp_path):
    if host_programs.find("systemd-analyze") is None:
        pytest.skip("needs systemd-analyze")
    for unit in (REPOSITORY / "deploy/systemd").iterdir():
        # It looks for the program, which this machine has nowhere that systemd would look.
        (tmp_path / unit.name).write_text(unit.read_text().replace("=spacebox ", "=/bin/true "))
    verify = ["systemd-analyze", "verify", "--recursive-errors=no", *tmp_path.iterdir()]
    result = subprocess.run(verify, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
def test_the_server_tells_systemd_once_it_answers(make_home, tmp_path):
    home = make_home()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address := str(tmp_path / "notify"))
        manager.settimeout(120)
        home.cli(
            "serve",
            "--detach",
            "--listen",
            "127.0.0.1:0",
            env=home.env | {"NOTIFY_SOCKET": address},
        )
        assert manager.recv(100) == b"READY=1"
    assert local.find(home.paths)


@pytest.mark.slow
def test_actionlint_finds_no_fault_in_the_workflow():
    argv = [programs.from_conda("actionlint"), REPOSITORY / "deploy/github/sandbox.yml"]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


# Each prints what a tab after `spacebox sna` offers.
COMPLETING = {
    "bash": """
        eval "$(spacebox --show-completion)"
        COMP_WORDS=(spacebox sna) COMP_CWORD=1
        $(complete -p spacebox | cut -d ' ' -f 5) spacebox
        echo "${COMPREPLY[@]}"
    """,
    "zsh": """
        autoload -U compinit && compinit -u -D
        eval "$(spacebox --show-completion; true)"
        _arguments() { echo "$@"; }
        words=(spacebox sna) CURRENT=2
        $_comps[spacebox]
    """,
    "fish": "spacebox --show-completion | source; complete -C 'spacebox sna'",
}


@pytest.mark.parametrize(
    "shell", ["bash", *(pytest.param(each, marks=pytest.mark.slow) for each in ("zsh", "fish"))]
)
def test_a_real_shell_completes_commands(tmp_path, shell):
    (tmp_path / "spacebox").write_text(f"#!{sys.executable}\nimport spacebox.__main__\n")
    (tmp_path / "spacebox").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    argv = [shutil.which(shell) or programs.from_conda(shell), "-c", COMPLETING[shell]]
    result = subprocess.run(argv, env=env, capture_output=True, text=True)
    assert "snapshot" in result.stdout, result.stderr
    assert "serve" not in result.stdout
