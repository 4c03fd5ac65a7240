"""Changes to files, from inotify. Trees are walked on worker threads, as the request's user."""

import errno
import os
import select
import struct
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from .. import linux, users, wire
from ..loop import Loop, Timer, Work
from ..requests import Header, RefusalError, Request, refusal_for
from . import trees
from .transfers import is_draft, replaces_a_file

MAX_WATCHES = 64
_MAX_BACKLOG = 16384
_REPLY_CHARACTERS = 256 * 1024
_EVENT = struct.Struct("iIII")
_MODIFY, _ATTRIB, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
_SELF_GONE, _OVERFLOW, _IGNORED, _IS_DIRECTORY = 0xC00, 0x4000, 0x8000, 0x4000_0000
_EXCLUDE_UNLINKED = 0x400_0000
_KINDS = {
    _MODIFY: "modified",
    _ATTRIB: "chmod",
    _MOVED_FROM: "renamed",
    _MOVED_TO: "created",
    _CREATE: "created",
    _DELETE: "removed",
}
_MASK = sum(_KINDS) | _SELF_GONE | _EXCLUDE_UNLINKED


class Tree:
    """Turns inotify's events into paths, and follows directories as they come and go."""

    def __init__(self, path: str, *, recursive: bool) -> None:
        self.fd = linux.inotify_init()
        self.backlog: deque[tuple[str, str]] = deque()
        self._path = os.path.normpath(path)
        self._recursive = recursive
        self._directories: dict[int, str] = {}
        # The rename that ends an upload, and what it means to whoever watches.
        self._upload: tuple[int, list[str]] = 0, []
        self._is_file = self._lost = self._ended = False

    def begin(self) -> None:
        os.stat(self._path)
        # Editors replace a file rather than write to it, which only its directory sees.
        self._is_file = not os.path.isdir(self._path)
        self._recursive &= not self._is_file
        self._root = os.path.dirname(self._path) if self._is_file else self._path
        self._follow(self._root, announce=False)
        self._root_watch = next(iter(self._directories))

    def take(self) -> Header:
        with suppress(BlockingIOError):
            while not self.backlog and not self._lost:
                self._digest(os.read(self.fd, 64 * 1024))
        if not (self.backlog or self._ended or self._root_is_there()):
            self._note(self._path, "removed")
            self._ended = True
        events, room = [], _REPLY_CHARACTERS
        while self.backlog and room > 0:
            events.append(self.backlog.popleft())
            room -= len(events[-1][0]) + 16
        lost, self._lost = self._lost, False
        return {"events": events, "lost": lost, "ended": self._ended and not self.backlog}

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        os.close(fd)

    def _root_is_there(self) -> bool:
        """inotify says nothing of a removed directory for as long as some process is in it."""
        try:
            return linux.inotify_add(self.fd, self._root, _MASK) == self._root_watch
        except OSError as error:
            return error.errno not in (errno.ENOENT, errno.ENOTDIR)

    def _digest(self, packed: bytes) -> None:
        position = 0
        while position < len(packed):
            watch, mask, cookie, size = _EVENT.unpack_from(packed, position)
            position += _EVENT.size + size
            name = os.fsdecode(packed[position - size : position].rstrip(b"\0"))
            if mask & _OVERFLOW:
                self._lost = True
                with suppress(OSError):
                    self._follow(self._root, announce=False)
            elif mask & _IGNORED:
                self._directories.pop(watch, None)
            elif (directory := self._directories.get(watch)) is None:
                continue
            elif name:
                self._on_entry(os.path.join(directory, name), mask, cookie)
            elif mask & _SELF_GONE and directory == self._root:
                self._note(self._path, "removed")
                self._ended = True

    def _on_entry(self, path: str, mask: int, cookie: int) -> None:
        if mask & _MOVED_FROM and is_draft(path):
            self._upload = (
                cookie,
                ["modified"] if replaces_a_file(path) else ["created", "modified"],
            )
        if mask & _MOVED_TO and cookie == self._upload[0]:
            for kind in self._upload[1]:
                self._note(path, kind)
            return
        self._note(path, _KINDS.get(mask & ~_IS_DIRECTORY, "unknown"))
        if not (self._recursive and mask & _IS_DIRECTORY):
            return
        if mask & _MOVED_FROM:
            for watch, directory in list(self._directories.items()):
                if f"{directory}/".startswith(f"{path}/"):
                    del self._directories[watch]
                    linux.inotify_remove(self.fd, watch)
        elif mask & (_CREATE | _MOVED_TO):
            with suppress(OSError):  # What was made in it before we got here is announced now.
                self._follow(path, announce=bool(mask & _CREATE))

    def _follow(self, top: str, *, announce: bool) -> None:
        pending = [top]
        with trees.Shortener() as shorten:
            while pending:
                directory = pending.pop()
                try:
                    short = shorten(directory)
                    self._directories[linux.inotify_add(self.fd, short, _MASK)] = directory
                    for item in list(os.scandir(short)) if self._recursive else ():
                        path = os.path.join(directory, item.name)
                        if announce:
                            self._note(path, "created")
                        if item.is_dir(follow_symlinks=False):
                            pending.append(path)
                except OSError as error:
                    if error.errno == errno.ENOSPC:
                        message = "the tree has more directories than fs.inotify.max_user_watches"
                        raise RefusalError("invalid_request", message, field="path") from None
                    if error.errno == errno.ENAMETOOLONG:
                        raise refusal_for(error) from None
                    if directory == top:
                        raise

    def _note(self, path: str, kind: str) -> None:
        if is_draft(path) or (self._is_file and path != self._path):
            return
        if len(self.backlog) == _MAX_BACKLOG:
            self._lost = True
        elif not self.backlog or self.backlog[-1] != (path, kind):
            self.backlog.append((path, kind))


class Watch:
    def __init__(self, loop: Loop, request: Request) -> None:
        self._loop = loop
        self._user = users.lookup(request.args["user"])
        path = self._user.resolve(request.args["path"])
        self._tree = Tree(path, recursive=request.args["recursive"])
        # One that is polled has no connection to end with.
        self.kept: bool = request.args.get("kept", False)
        self._lock = threading.Lock()
        self._waiting: tuple[Request, Timer] | None = None
        self._offload(request, self._tree.begin)

    def read(self, request: Request) -> None:
        self._answer()
        self._waiting = request, self._loop.later(wire.LONG_POLL_SECONDS, self._answer)
        if self._tree.backlog or self.kept:
            self._answer()
        else:
            self._loop.watch(self._tree.fd, select.EPOLLIN, self._answer)

    def close(self, request: Request) -> None:
        self._answer()
        self._offload(request, self._tree.close)

    def _answer(self) -> None:
        if self._waiting:
            (request, timer), self._waiting = self._waiting, None
            self._loop.cancel(timer)
            self._loop.unwatch(self._tree.fd)
            self._offload(request, self._tree.take)

    def _offload(self, request: Request, work: Work) -> None:
        def run() -> Header | bytes | None:
            with self._lock, users.acting_as(self._user):
                return work()

        self._loop.offload(request, run)


class Watches:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._open: dict[str, Watch] = {}

    def handlers(self) -> dict[str, Callable[[Request], None]]:
        return {"watch": self._begin, "watch_read": self._read, "watch_close": self._close}

    def abandon(self) -> None:
        for name in [name for name, watch in self._open.items() if not watch.kept]:
            self._open.pop(name).close(Request({}, b"", lambda *_: None))

    def _begin(self, request: Request) -> None:
        if len(self._open) >= MAX_WATCHES:
            raise RefusalError("rate_limited", f"{MAX_WATCHES} file watches are already open")
        self._open[request.args["name"]] = Watch(self._loop, request)

    def _read(self, request: Request) -> None:
        if (watch := self._open.get(request.args["name"])) is None:
            raise RefusalError("not_found", "there is no such watch")
        watch.read(request)

    def _close(self, request: Request) -> None:
        if watch := self._open.pop(request.args["name"], None):
            watch.close(request)
        else:
            request.reply()
