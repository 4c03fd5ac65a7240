"""Runs `spacebox verify` as an operator would, and checks that it leaves nothing behind."""

import json
import os
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.home import SPACEBOX, environment

root_only = pytest.mark.skipif(os.geteuid() != 0, reason="needs root: sudo make test")


class Verifier:
    def __init__(self, directory):
        self.home, self.scratch = directory / "home", directory / "scratch"
        self.scratch.mkdir()
        self.env = environment(self.home)

    def set(self, **settings):
        self.env |= environment(self.home, **settings)
        return self

    def start(self, *arguments):
        return subprocess.Popen(
            [*SPACEBOX, "verify", "--scratch", self.scratch, *arguments],
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments):
        with self.start(*arguments) as process:
            try:
                printed, said = process.communicate()
            finally:
                process.terminate()
        assert "Traceback" not in said, said
        self.check_nothing_is_left()
        return process.returncode, printed

    def report(self, *arguments):
        code, printed = self.run("--json", *arguments)
        return code, json.loads(printed)

    def check_nothing_is_left(self):
        assert list(self.scratch.iterdir()) == []
        assert self.processes() == []

    def processes(self):
        """The server and each jail's `tail` write to a file in the scratch folder."""
        found = []
        for output in Path("/proc").glob("[0-9]*/fd/1"):
            with suppress(OSError):
                if output.readlink().is_relative_to(self.scratch):
                    found.append(int(output.parts[2]))
        return found


def outcomes(report):
    return {check["name"]: check for section in report["sections"] for check in section["checks"]}


def having(status, report):
    return {name for name, check in outcomes(report).items() if check["status"] == status}
