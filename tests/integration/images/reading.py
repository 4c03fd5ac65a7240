"""Reads a squashfs back with unsquashfs, which had no part in making it."""

import os
import re
from typing import NamedTuple

from spacebox.host import programs

_LINE = re.compile(r"(\S{10}) (\d+)/(\d+) +(\d+|\d+, *\d+) (\S+ \S+) squashfs-root/?(.*)")


class Listed(NamedTuple):
    mode: str
    uid: int
    gid: int
    size: str
    link: str


def listing(image):
    found = {}
    for line in os.fsdecode(programs.run("unsquashfs", "-lln", image)).splitlines():
        mode, uid, gid, size, _, rest = _LINE.fullmatch(line).groups()
        path, _, link = rest.partition(" -> ")
        found[path] = Listed(mode, int(uid), int(gid), size.replace(" ", ""), link)
    return found


def paths(image):
    return set(listing(image)) - {""}


def content(image, path):
    return programs.run("unsquashfs", "-no-wildcards", "-cat", image, path)


def extract(image):
    programs.run("unsquashfs", "-d", into := image.with_name(f"{image.name}.files"), image)
    return into
