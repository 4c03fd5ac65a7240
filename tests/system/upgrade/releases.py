"""Earlier releases, each installed from git history into a virtual environment of its own."""

import platform
import subprocess
import sys
from dataclasses import dataclass

import pytest

from spacebox.host import files
from tests.support.home import CACHE, REPOSITORY

# Add each release here. Every test of this package then runs for it too.
COMMITS = ["cbfa941e010b6f3f1fcdab87c7dd83e4499dfcb8"]


@dataclass(frozen=True)
class Release:
    commit: str

    @property
    def directory(self):
        return CACHE / "releases" / f"{self.commit[:12]}-python{platform.python_version()}"

    @property
    def source(self):
        return self.directory / "source"

    @property
    def python(self):
        return self.directory / "venv/bin/python"

    @property
    def program(self):
        return [self.python, "-m", "spacebox"]

    def install(self):
        """With the versions of its libraries that it was released with."""
        self.directory.parent.mkdir(parents=True, exist_ok=True)
        with files.locked(self.directory.parent / ".lock"):
            if not (done := self.directory / "installed").exists():
                archive = self._archive()
                files.remove_tree(self.directory)
                self.source.mkdir(parents=True)
                subprocess.run(["tar", "-x", "-C", self.source], input=archive, check=True)
                subprocess.run([sys.executable, "-m", "venv", self.directory / "venv"], check=True)
                pip = [self.python, "-m", "pip", "install", "--quiet"]
                pinned = ["--constraint", "constraints.txt", ".[cluster]"]
                subprocess.run([*pip, *pinned], cwd=self.source, check=True)
                done.touch()
        return self

    def _archive(self):
        git = subprocess.run(["git", "archive", self.commit], cwd=REPOSITORY, capture_output=True)
        if git.returncode:
            pytest.fail(
                f"the release {self.commit} is not in this checkout's git history. The upgrade "
                "tests need a full clone; in a shallow one, run `git fetch --unshallow`.\n"
                + git.stderr.decode(),
                pytrace=False,
            )
        return git.stdout
