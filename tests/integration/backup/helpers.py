import os

from spacebox.backup import create
from spacebox.backup import restore as restoring
from spacebox.config.paths import Paths
from spacebox.config.settings import Settings

SETTINGS = Settings(min_free_disk_mib=0)
WRITE = "echo {0} > file; echo {0} > /dev/shm/file"
READ = "cat file /dev/shm/file"


def paths_of(home):
    return Paths(home, home.parent / "no-cache")


def back_up(home, file, settings=SETTINGS, **options):
    return create.take(paths_of(home), settings, file, **options)


def restore(file, home, settings=SETTINGS):
    with restoring.opened(file) as reader:
        return restoring.restore(reader, paths_of(home), settings)


def names_in(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


def allocated(*directories):
    found = (path.stat() for directory in directories for path in directory.rglob("*"))
    return sum({status.st_ino: status.st_blocks * 512 for status in found}.values())


def flip(file, offset):
    with file.open("r+b") as stream:
        byte = os.pread(stream.fileno(), 1, offset)
        os.pwrite(stream.fileno(), bytes([byte[0] ^ 0x10]), offset)


def states(home):
    return dict(home.query("SELECT id, state FROM sandboxes"))
