"""A guest's files, in a dictionary. It has no links, owners or permissions."""

import errno
import os
import posixpath
import time


def error(number, path):
    return OSError(number, os.strerror(number), path)


def home_of(user):
    return "/root" if user.partition(":")[0] in ("root", "0") else f"/home/{user}"


def resolve(path, start, user):
    if path[:2] in ("~", "~/"):
        start, path = home_of(user), path[2:]
    return posixpath.normpath(posixpath.join(start, path))


class Filesystem:
    def __init__(self, stored=None):
        # By path: the content, or None for a directory.
        self._entries = dict(stored or {"/": None})
        # The mount points whose contents are not the disk's, and those that can't be written.
        self._mounted, self._read_only = (), ()
        for path in ("/dev/shm", "/etc", "/home/user", "/proc", "/root", "/tmp"):
            self.mkdir(path, parents=True)

    def stored(self):
        """What a disk holds, and so what outlasts a boot."""
        elsewhere = ("/dev/", "/proc/", *self._mounted)
        return {k: v for k, v in self._entries.items() if not k.startswith(elsewhere)}

    def contents(self, path):
        return {each.removeprefix(path): self._entries[each] for each in self._below(path)}

    def mount(self, path, contents, mode):
        self._entries |= {path + name: content for name, content in contents.items()}
        self._mounted += (f"{path}/",) * (mode != "cow")
        self._read_only += (f"{path}/",) * (mode == "ro")

    def exists(self, path):
        return path in self._entries

    def is_directory(self, path):
        return self._entries.get(path, b"") is None

    def read(self, path):
        if (content := self._find(path)) is None:
            raise error(errno.EISDIR, path)
        return content

    def write(self, path, data, *, append=False):
        if self.is_directory(path):
            raise error(errno.EISDIR, path)
        self._check_parent(path)
        if path != "/dev/null":
            self._entries[path] = (self._entries.get(path, b"") if append else b"") + data

    def mkdir(self, path, *, parents):
        if self.is_directory(path):
            return
        if self.exists(path):
            raise error(errno.EEXIST, path)
        if parents:
            self.mkdir(posixpath.dirname(path), parents=True)
        self._check_parent(path)
        self._entries[path] = None

    def remove(self, path, *, recursive):
        if (below := self._below(path)) and not recursive:
            raise error(errno.ENOTEMPTY, path)
        for each in (*below, path):
            self._entries.pop(each, None)

    def rename(self, path, to):
        self._find(path)
        self._check_parent(to)
        for each in (path, *self._below(path)):
            self._entries[to + each.removeprefix(path)] = self._entries.pop(each)

    def describe(self, path):
        """In the form of the agent's protocol."""
        content = self._find(path)
        kind, mode = ("directory", 0o755) if content is None else ("file", 0o644)
        return [path, kind, len(content or b""), mode, time.time(), 1000, 1000, None, 1]

    def list(self, path, depth=1):
        if self._find(path) is not None:
            raise error(errno.ENOTDIR, path)
        deepest = path.rstrip("/").count("/") + depth
        return [each for each in self._below(path) if each.count("/") <= deepest]

    def _below(self, path):
        prefix = path.rstrip("/") + "/"
        return sorted(each for each in self._entries if each.startswith(prefix) and each != "/")

    def _find(self, path):
        if not self.exists(path):
            raise error(errno.ENOENT, path)
        return self._entries[path]

    def _check_parent(self, path):
        if path.startswith(self._read_only):
            raise error(errno.EROFS, path)
        if self._find(posixpath.dirname(path)) is not None:
            raise error(errno.ENOTDIR, path)
