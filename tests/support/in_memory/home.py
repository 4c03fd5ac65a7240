"""A home whose server and CLI run on the in-memory runtime."""

import sys

from spacebox.config.paths import Paths
from tests.support import forking
from tests.support.home import REPOSITORY, Home
from tests.support.in_memory import host


class InMemoryHome(Home):
    def __init__(self, cache, directory, **settings):
        super().__init__(directory, cache=cache, **settings)
        self.paths = Paths(directory, cache)
        self.env["PYTHONPATH"] = str(REPOSITORY)

    def start(self, program=host.__name__):
        """`program` is a module whose `main` calls `host.install`."""
        return super().start(program)

    def spawn(self, *args, program=None, **options):
        return super().spawn(
            *args, program=program or [sys.executable, "-m", host.__name__], **options
        )

    def run_cli(self, args, **options):
        return forking.run(host.__name__, args, **options)
