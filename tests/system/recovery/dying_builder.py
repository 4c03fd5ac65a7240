"""spacebox on the in-memory runtime, killed as it stores or removes a release or a dataset.

The file `die` in its home says which: just `after` one is stored, or just `before` one is removed.
"""

import os
import signal
from pathlib import Path

from spacebox.host.artifact_cache import ArtifactCache
from tests.support.in_memory import host


def main():
    home = Path(os.environ["SPACEBOX_HOME"])
    get, remove = ArtifactCache.get, ArtifactCache.remove

    def die_if_told(artifacts, when):
        told = home / "die"
        if artifacts.directory == home / "templates" and told.exists() and told.read_text() == when:
            told.unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    def get_and_die(artifacts, *args, **options):
        folder = get(artifacts, *args, **options)
        die_if_told(artifacts, "after")
        return folder

    def die_or_remove(artifacts, folders):
        die_if_told(artifacts, "before")
        remove(artifacts, folders)

    ArtifactCache.get, ArtifactCache.remove = get_and_die, die_or_remove
    host.main()
