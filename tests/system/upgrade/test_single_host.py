"""An earlier release's backup, examples, SDK and command line, with today's server."""

import subprocess
import sys

import pytest

from spacebox.backup import restore
from tests.support.home import SPACEBOX, environment
from tests.system.upgrade.checks import (
    check_dataset_secret_and_policy,
    check_disk,
    check_memory,
    files_holding,
    listing,
)

pytestmark = pytest.mark.upgrade

# What each prints last. Those that are not listed need only succeed.
LAST_WORDS = {
    "coding_agent.py": "wrote fix.diff",
    "data_analysis.py": "saved chart.png",
    "demo.py": "delete",
    "grader.py": "7 graded, 1 accepted",
}
# It runs the example that it is given beside a git server.
WRAPPERS = {"coding_agent.py": "with_private_git.py"}


def test_its_backup_is_restored(single_host):
    site = single_host
    with site.another_home("restored") as home:
        home.cli("restore", site.backup)
        home.start()
        found = listing(home)
        assert found.pop("sandboxes").keys() == site.before["sandboxes"].keys()
        assert found.items() <= site.before.items()
        for name in ("suspended", "running"):
            (box := home.connect(name)).wake()
            check_memory(site, box, name)
        check_dataset_secret_and_policy(site, box)
        (box := home.connect("stopped")).boot()
        check_disk(site, box, "stopped")
        assert files_holding(home.paths.home, site.canary) == []


def test_the_upgraded_home_is_sound_and_is_backed_up_whole(single_host, tmp_path):
    single_host.server.cli("doctor")
    single_host.server.cli("backup", file := tmp_path / "backup")
    with restore.opened(file) as reader:
        sources = {fate.id: fate.source for fate in reader.index.sandboxes}
    file.unlink()
    assert sources[single_host.made.sandboxes["e2b"]] == "checkpoint"


@pytest.mark.timeout(900)
def test_its_examples_run(single_host, tmp_path):
    folder = single_host.release.source / "examples"
    examples = [path for path in sorted(folder.glob("*.py")) if path.name not in WRAPPERS.values()]
    assert examples
    for example in examples:
        command = [sys.executable, example]
        if wrapper := WRAPPERS.get(example.name):
            command = [sys.executable, folder / wrapper, *command]
        printed = subprocess.check_output(
            command, cwd=tmp_path, env=single_host.server.env, text=True
        )
        assert printed.splitlines()[-1].startswith(LAST_WORDS.get(example.name, "")), printed


def test_its_sdk_and_command_line_work_with_today_s_server(single_host, tmp_path):
    release, server = single_host.release, single_host.server
    assert server.program == SPACEBOX
    env = environment(tmp_path, cache=tmp_path)
    env |= {"SPACE_API_URL": server.url, "SPACE_API_TOKEN": server.token}

    def run(*command):
        return subprocess.check_output(command, env=env, stdin=subprocess.DEVNULL, text=True)

    run(release.python, release.source / "examples/demo.py")
    box = run(*release.program, "create", "--env", "A=1").strip()
    assert run(*release.program, "exec", box, "sh", "-c", "echo $A") == "1\n"
    snapshot = run(*release.program, "snapshot", "create", box).strip()
    assert box in run(*release.program, "ls")
    assert snapshot in run(*release.program, "snapshot", "ls")
    run(*release.program, "rm", box)
