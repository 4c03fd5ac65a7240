"""Whole programs, with nothing but the variables that `spacebox env` prints."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from e2b import TimeoutException
from e2b_code_interpreter import Sandbox as Interpreter

from tests.support.home import installed

NPM_PACKAGES = ("e2b@2.62.1", "@e2b/code-interpreter@2.9.1")


def test_a_javascript_program_runs_unchanged(server, tmp_path):
    npm = [installed("npm", "npm"), "install", "--silent", "--no-audit", "--prefix", tmp_path]
    subprocess.run([*npm, *NPM_PACKAGES], check=True, env=server.env)
    program = shutil.copy(Path(__file__).with_name("program.mjs"), tmp_path)
    result = subprocess.run(["node", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {
        "node": "42\n",
        "failed": 3,
        "watch": "a b.txt",
        "listed": ["\u96ea.txt 3"],
        "signed": "one",
        "terminal": True,
        "states": ["paused"],
        "kept": "two",
        "running": False,
        "code": "42",
    }


def test_the_python_code_interpreter_runs_unchanged(create):
    sandbox = create(None, Interpreter, envs={"A": "sandbox"})
    first = sandbox.run_code("import os; x = 41; print(os.environ['A'])")
    assert first.logs.stdout == ["sandbox\n"]
    with pytest.raises(TimeoutException):
        sandbox.run_code("import time; time.sleep(1000)", timeout=1)
    assert sandbox.run_code("x + 1").text == "42"
    plot = sandbox.run_code("import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()")
    assert (plot.results[0].chart.type, plot.results[0].png[:5]) == ("line", "iVBOR")

    context = sandbox.create_code_context(language="bash", cwd="/tmp")
    assert sandbox.run_code("pwd", context=context).logs.stdout == ["/tmp\n"]
    sandbox.remove_code_context(context.id)
    assert context.id not in [each.id for each in sandbox.list_code_contexts()]
    assert sandbox.run_code("1 / 0").error.name == "ZeroDivisionError"
