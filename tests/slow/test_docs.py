"""The examples in the docs that need nothing from outside, run as they are printed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import REPOSITORY

pytestmark = pytest.mark.slow

# The page, something that only that example holds, and something that it prints.
EXAMPLES = [
    ("README.md", "hello.py", "hello"),
    ("docs/api.md", "api()", "process_exited"),
    ("docs/code-interpreter.md", "df.describe()", "mean"),
    ("docs/datasets.md", "dataset upload", "/data/datasets.md"),
    ("docs/jobs.md", "while True", "cpu_limit"),
    ("docs/jobs.md", "get_or_create", "suspended"),
    ("docs/jobs.md", "logs -f", "done"),
    ("docs/lifecycle.md", "box.fork(3)", "sbx-"),
    ("docs/sdk-and-cli.md", "process.write", "HELLO"),
]


@pytest.mark.parametrize(("page", "mark", "printed"), EXAMPLES)
def test_an_example_runs(server, tmp_path, page, mark, printed):
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)
    [(language, code)] = [each for each in blocks if mark in each[1]]
    shutil.copytree(REPOSITORY / "docs", tmp_path / "docs")
    shutil.copy(REPOSITORY / "README.md", tmp_path)
    program = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {"cwd": tmp_path, "env": server.env | {"PATH": path}, "stdin": subprocess.DEVNULL}
    assert printed in subprocess.check_output([*program, code], text=True, **options)
