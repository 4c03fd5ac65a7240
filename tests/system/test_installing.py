import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support.home import REPOSITORY, eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

TYPED = """
from spacebox import Sandbox
with Sandbox.create() as box:
    print(box.run(["echo", "installed"], timeout=60).stdout.strip())
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_works_outside_the_checkout(make_home, tmp_path, source):
    requirement = f"git+file://{REPOSITORY}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, REPOSITORY], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    scripts = tmp_path / "venv/bin"
    subprocess.run([scripts / "pip", "install", "-q", requirement], check=True)

    def run(*argv):
        return subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True).stdout

    env = make_home().env
    (tmp_path / "good.py").write_text(TYPED)
    (tmp_path / "bad.py").write_text(TYPED.replace("60", '"60"'))
    assert run(scripts / "python", "good.py") == "installed\n"
    assert run(scripts / "spacebox", "run", "-n", "echo", "hi") == "hi\n"
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", scripts / "python"]
    assert "Success" in run(*mypy, "good.py")
    assert 'Argument "timeout"' in run(*mypy, "bad.py")


def test_setup_interrupted_and_then_run_twice_at_once(make_home, tmp_path):
    cache = tmp_path / "cache"
    home = make_home(cache=cache, accelerator="tcg")

    def interrupt(number, when):
        with home.spawn("setup", start_new_session=True) as setup:
            eventually(lambda: when() or setup.poll() is not None, 900)
            # Ctrl-C reaches the whole group. A kill leaves the builders running.
            os.kill(-setup.pid if number == signal.SIGINT else setup.pid, number)
        assert setup.returncode != 0

    interrupt(signal.SIGINT, lambda: list(cache.glob("images/.seed-*.partial-*/template")))
    interrupt(signal.SIGKILL, lambda: list(cache.glob("images/.kernel-*.partial-*/*")))
    interrupt(signal.SIGKILL, lambda: list(cache.glob("workbench/*/jail.json")))
    both = [home.spawn("setup", stderr=subprocess.PIPE) for _ in range(2)]
    assert all(b"ready: " in setup.communicate()[1] for setup in both)
    assert not [*cache.glob("*/.*partial*"), *cache.glob("workbench/[!.]*")]
    assert home.cli("run", "echo", "whole").stdout == b"whole\n"
    home.cli("down")
    shutil.rmtree(cache)
