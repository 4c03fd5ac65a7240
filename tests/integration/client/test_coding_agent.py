"""The example, against a real git server on loopback that demands the token."""

import base64
import mmap
import subprocess
import sys

import pytest

from examples import coding_agent, with_private_git
from spacebox.node.storage.drives import DISK
from spacebox.runtime.microvm.vm import PAGES
from tests.support.home import REPOSITORY, environment

pytestmark = pytest.mark.slow


def passes_its_tests(repository):
    command = [sys.executable, "-B", "-m", "unittest"]
    return subprocess.run(command, cwd=repository, capture_output=True).returncode == 0


def files_holding(directory, text):
    found = set()
    for path in directory.rglob("*"):
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                if data.find(text) >= 0:
                    found.add(path.name)
    return found


def test_the_documented_command_gives_a_diff_that_mends_the_repository(tmp_path):
    programs = [REPOSITORY / "examples" / x for x in ("with_private_git.py", "coding_agent.py")]
    command = [word for program in programs for word in (sys.executable, program)]
    env = environment(tmp_path / "home")
    printed = subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
    assert printed.splitlines()[1:] == [
        "tests before: FAILED (failures=1)",
        "tests after: OK",
        "found coding-agent: suspended",
        "wrote fix.diff",
    ]
    assert not (tmp_path / "home").exists()
    with_private_git.make_repository(repository := tmp_path / "repository")
    assert not passes_its_tests(repository)
    subprocess.run(["git", "apply", tmp_path / "fix.diff"], cwd=repository, check=True)
    assert passes_its_tests(repository)


def test_the_clone_needs_the_token_and_the_guest_never_holds_it(make_home, tmp_path, monkeypatch):
    with with_private_git.private_git(tmp_path) as variables:
        url, token = variables.pop("GIT_URL"), variables.pop("GIT_TOKEN")
        home = make_home()
        home.env |= variables
        home.start()
        monkeypatch.setenv("SPACE_API_URL", home.url)
        monkeypatch.setenv("SPACE_API_TOKEN", home.token)
        coding_agent.work(url, token)

        # Suspended, all that the guest has in memory and on disk is in these files.
        box = home.connect(coding_agent.NAME)
        saved = home.paths.sandboxes / box.id
        assert files_holding(saved, b"sum(values) / len") >= {PAGES, DISK}
        for form in (token.encode(), base64.b64encode(f"x-access-token:{token}".encode())):
            assert files_holding(saved, form) == set()

        box.wake()
        fetch = ["git", "-C", "repo", "fetch"]
        assert "Authentication failed" in box.run(fetch, env={"GIT_TOKEN": "wrong"}).stderr
        box.run(fetch).check()
