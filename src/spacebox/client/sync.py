"""The sync SDK. Each class wraps its async counterpart, and has no logic of its own.

A wrapper calls the async method and drives the coroutine with `run_sync`. That needs no event loop,
because the wrapped object uses `BlockingIo`, which blocks where `AsyncIo` would suspend (see
transport/io.py). The `_Blocking...` subclasses select it for class methods such as `create`.
Wrappers keep the async method's signature and docstring, so a parameter is declared only once.
"""

import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from datetime import datetime
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from spacebox.client.coding.shell import AsyncShell
from spacebox.client.commands.code import AsyncContexts
from spacebox.client.commands.process import AsyncProcess
from spacebox.client.credentials import AsyncCredential
from spacebox.client.datasets import AsyncDataset
from spacebox.client.files.file_tree import AsyncFileTree
from spacebox.client.files.sandbox_files import AsyncFiles
from spacebox.client.files.watch import AsyncWatch
from spacebox.client.pools import AsyncPools
from spacebox.client.results import FileEvent, Output, SandboxInfo, VolumeInfo
from spacebox.client.sandbox.network import AsyncNetwork
from spacebox.client.sandbox.ports import AsyncPorts
from spacebox.client.sandbox.sandbox import AsyncSandbox
from spacebox.client.templates import AsyncTemplate
from spacebox.client.transport.io import BlockingIo, iterate_sync, run_sync
from spacebox.client.volumes import AsyncVolume, AsyncVolumeFiles

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")

Method = Callable[Concatenate[Any, P], T]
Pending = Coroutine[Any, Any, T]


def _converted(method: Method[P, T], convert: Callable[[T], R]) -> Method[P, R]:
    """Wrap an async class's method: call it on `self._inner`, and `convert` what it returns."""

    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return convert(method(self._inner, *args, **kwargs))

    functools.update_wrapper(call, method)
    return call


def _blocking(method: Method[P, Pending[T]]) -> Method[P, T]:
    return _converted(method, run_sync)


def _iterating(method: Method[P, AsyncIterator[T]]) -> Method[P, Iterator[T]]:
    return _converted(method, iterate_sync)


def _static(function: Callable[P, Pending[T]], convert: Callable[[T], R]) -> Callable[P, R]:
    """Wrap an async class method: run it to completion, and `convert` its result."""

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return convert(run_sync(function(*args, **kwargs)))

    functools.update_wrapper(call, function)
    return call


class Watch:
    __doc__ = AsyncWatch.__doc__

    def __init__(self, inner: AsyncWatch) -> None:
        self._inner = inner

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> FileEvent:
        try:
            return run_sync(self._inner.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = _blocking(AsyncWatch.close)


def _watch(pending: Pending[AsyncWatch]) -> Watch:
    return Watch(run_sync(pending))


class Ports:
    __doc__ = AsyncPorts.__doc__

    def __init__(self, inner: AsyncPorts) -> None:
        self._inner = inner

    open = _blocking(AsyncPorts.open)
    close = _blocking(AsyncPorts.close)
    list = _blocking(AsyncPorts.list)


class Contexts:
    __doc__ = AsyncContexts.__doc__

    def __init__(self, inner: AsyncContexts) -> None:
        self._inner = inner

    create = _blocking(AsyncContexts.create)
    list = _blocking(AsyncContexts.list)
    restart = _blocking(AsyncContexts.restart)
    delete = _blocking(AsyncContexts.delete)


class FileTree:
    def __init__(self, inner: AsyncFileTree) -> None:
        self._inner = inner

    read_bytes = _blocking(AsyncFileTree.read_bytes)
    read_text = _blocking(AsyncFileTree.read_text)
    stream = _iterating(AsyncFileTree.stream)
    write = _blocking(AsyncFileTree.write)
    upload = _blocking(AsyncFileTree.upload)
    download = _blocking(AsyncFileTree.download)
    stat = _blocking(AsyncFileTree.stat)
    list = _blocking(AsyncFileTree.list)
    mkdir = _blocking(AsyncFileTree.mkdir)
    remove = _blocking(AsyncFileTree.remove)
    rename = _blocking(AsyncFileTree.rename)


class Files(FileTree):
    __doc__ = AsyncFiles.__doc__

    read_lines = _blocking(AsyncFiles.read_lines)
    edit = _blocking(AsyncFiles.edit)
    grep = _blocking(AsyncFiles.grep)
    glob = _blocking(AsyncFiles.glob)
    watch = _converted(AsyncFiles.watch, _watch)
    changes = _blocking(AsyncFiles.changes)
    diff = _blocking(AsyncFiles.diff)


class VolumeFiles(FileTree):
    __doc__ = AsyncVolumeFiles.__doc__


class Network:
    __doc__ = AsyncNetwork.__doc__

    def __init__(self, inner: AsyncNetwork) -> None:
        self._inner = inner

    set = _blocking(AsyncNetwork.set)
    add = _blocking(AsyncNetwork.add)
    update = _blocking(AsyncNetwork.update)
    policy = _blocking(AsyncNetwork.policy)
    suggest = _blocking(AsyncNetwork.suggest)
    summary = _blocking(AsyncNetwork.summary)
    events = _blocking(AsyncNetwork.events)
    follow = _iterating(AsyncNetwork.follow)


class _BlockingCredential(AsyncCredential):
    _io = BlockingIo()


def _credential(inner: AsyncCredential) -> "Credential":
    return Credential(inner)


def _credentials(found: Sequence[AsyncCredential]) -> "list[Credential]":
    return [Credential(each) for each in found]


class Credential:
    __doc__ = AsyncCredential.__doc__

    def __init__(self, inner: AsyncCredential) -> None:
        self._inner = inner
        self.id = inner.id
        self.hosts = inner.hosts
        self.created_at = inner.created_at

    def __repr__(self) -> str:
        return repr(self._inner)

    @property
    def updated_at(self) -> datetime:
        return self._inner.updated_at

    create = staticmethod(_static(_BlockingCredential.create, _credential))
    connect = staticmethod(_static(_BlockingCredential.connect, _credential))
    list = staticmethod(_static(_BlockingCredential.list, _credentials))
    rotate = _blocking(AsyncCredential.rotate)
    delete = _blocking(AsyncCredential.delete)


class Process:
    __doc__ = AsyncProcess.__doc__

    def __init__(self, inner: AsyncProcess) -> None:
        self._inner = inner
        self.id = inner.id

    def __repr__(self) -> str:
        return repr(self._inner)

    @property
    def lossless(self) -> bool:
        return self._inner.lossless

    @lossless.setter
    def lossless(self, value: bool) -> None:
        self._inner.lossless = value

    @property
    def deadline(self) -> float | None:
        return self._inner.deadline

    @deadline.setter
    def deadline(self, value: float | None) -> None:
        self._inner.deadline = value

    def __iter__(self) -> Iterator[Output]:
        return iterate_sync(aiter(self._inner))

    info = _blocking(AsyncProcess.info)
    so_far = _iterating(AsyncProcess.so_far)
    wait = _blocking(AsyncProcess.wait)
    write = _blocking(AsyncProcess.write)
    close_stdin = _blocking(AsyncProcess.close_stdin)
    resize = _blocking(AsyncProcess.resize)
    signal = _blocking(AsyncProcess.signal)
    kill = _blocking(AsyncProcess.kill)


class _BlockingSandbox(AsyncSandbox):
    _io = BlockingIo()


def _sandbox(inner: AsyncSandbox) -> "Sandbox":
    return Sandbox(inner)


def _sandboxes(pending: Pending[list[AsyncSandbox]]) -> "list[Sandbox]":
    return [Sandbox(each) for each in run_sync(pending)]


def _process(pending: Pending[AsyncProcess]) -> Process:
    return Process(run_sync(pending))


class Shell:
    __doc__ = AsyncShell.__doc__

    def __init__(self, inner: AsyncShell) -> None:
        self._inner = inner

    run = _blocking(AsyncShell.run)
    start = _converted(AsyncShell.start, _process)
    directory = _blocking(AsyncShell.directory)
    reset = _blocking(AsyncShell.reset)


class Sandbox:
    __doc__ = AsyncSandbox.__doc__

    def __init__(self, inner: AsyncSandbox) -> None:
        self._inner = inner
        self.id = inner.id
        self.files = Files(inner.files)
        self.network = Network(inner.network)
        self.ports = Ports(inner.ports)
        self.contexts = Contexts(inner.contexts)

    def __repr__(self) -> str:
        return repr(self._inner)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        run_sync(self._inner.__aexit__())

    @property
    def info(self) -> SandboxInfo:
        """The sandbox as of the last `refresh`, or the last call that changed its state."""
        return self._inner.info

    create = staticmethod(_static(_BlockingSandbox.create, _sandbox))
    connect = staticmethod(_static(_BlockingSandbox.connect, _sandbox))
    get_or_create = staticmethod(_static(_BlockingSandbox.get_or_create, _sandbox))
    delete_matching = staticmethod(_static(_BlockingSandbox.delete_matching, lambda ids: ids))
    list = staticmethod(_static(_BlockingSandbox.list, lambda found: found))
    run = _blocking(AsyncSandbox.run)
    run_code = _blocking(AsyncSandbox.run_code)
    start = _converted(AsyncSandbox.start, _process)
    shell = _converted(AsyncSandbox.shell, Shell)
    terminal = _converted(AsyncSandbox.terminal, _process)
    sessions = _blocking(AsyncSandbox.sessions)
    revoke_session = _blocking(AsyncSandbox.revoke_session)
    process = _converted(AsyncSandbox.process, _process)
    processes = _blocking(AsyncSandbox.processes)
    refresh = _blocking(AsyncSandbox.refresh)
    pause = _blocking(AsyncSandbox.pause)
    wake = _blocking(AsyncSandbox.wake)
    delete = _blocking(AsyncSandbox.delete)
    suspend = _blocking(AsyncSandbox.suspend)
    stop = _blocking(AsyncSandbox.stop)
    boot = _blocking(AsyncSandbox.boot)
    checkpoint = _blocking(AsyncSandbox.checkpoint)
    snapshots = _blocking(AsyncSandbox.snapshots)
    rollback = _blocking(AsyncSandbox.rollback)
    enable_snapshots = _blocking(AsyncSandbox.enable_snapshots)
    disable_snapshots = _blocking(AsyncSandbox.disable_snapshots)
    resize = _blocking(AsyncSandbox.resize)
    set_timeout = _blocking(AsyncSandbox.set_timeout)
    keep = _blocking(AsyncSandbox.keep)
    stats = _blocking(AsyncSandbox.stats)
    fork = _converted(AsyncSandbox.fork, _sandboxes)
    list_snapshots = staticmethod(_static(_BlockingSandbox.list_snapshots, lambda found: found))
    delete_snapshot = staticmethod(_static(_BlockingSandbox.delete_snapshot, lambda _: None))


class _BlockingPools(AsyncPools):
    _io = BlockingIo()


class Pools:
    __doc__ = AsyncPools.__doc__

    set = staticmethod(_static(_BlockingPools.set, lambda pool: pool))
    list = staticmethod(_static(_BlockingPools.list, lambda found: found))
    delete = staticmethod(_static(_BlockingPools.delete, lambda _: None))


class _BlockingTemplate(AsyncTemplate):
    _io = BlockingIo()


class Template:
    __doc__ = AsyncTemplate.__doc__

    build = staticmethod(_static(_BlockingTemplate.build, lambda release: release))
    commit = staticmethod(_static(_BlockingTemplate.commit, lambda release: release))
    get = staticmethod(_static(_BlockingTemplate.get, lambda template: template))
    list = staticmethod(_static(_BlockingTemplate.list, lambda found: found))
    tag = staticmethod(_static(_BlockingTemplate.tag, lambda _: None))
    delete = staticmethod(_static(_BlockingTemplate.delete, lambda _: None))
    prune = staticmethod(_static(_BlockingTemplate.prune, lambda count: count))


class _BlockingDataset(AsyncDataset):
    _io = BlockingIo()


class Dataset:
    __doc__ = AsyncDataset.__doc__

    upload = staticmethod(_static(_BlockingDataset.upload, lambda dataset: dataset))
    get = staticmethod(_static(_BlockingDataset.get, lambda dataset: dataset))
    list = staticmethod(_static(_BlockingDataset.list, lambda found: found))
    delete = staticmethod(_static(_BlockingDataset.delete, lambda _: None))


class _BlockingVolume(AsyncVolume):
    _io = BlockingIo()


def _volume(inner: AsyncVolume) -> "Volume":
    return Volume(inner)


def _clone(pending: Pending[AsyncVolume]) -> "Volume":
    return Volume(run_sync(pending))


class Volume:
    __doc__ = AsyncVolume.__doc__

    def __init__(self, inner: AsyncVolume) -> None:
        self._inner = inner
        self.id = inner.id
        self.name = inner.name
        self.files = VolumeFiles(inner.files)

    def __repr__(self) -> str:
        return repr(self._inner)

    @property
    def info(self) -> VolumeInfo:
        """The volume as of the last `refresh`, or the last call that changed it."""
        return self._inner.info

    create = staticmethod(_static(_BlockingVolume.create, _volume))
    connect = staticmethod(_static(_BlockingVolume.connect, _volume))
    list = staticmethod(_static(_BlockingVolume.list, lambda found: found))
    clone = _converted(AsyncVolume.clone, _clone)
    resize = _blocking(AsyncVolume.resize)
    refresh = _blocking(AsyncVolume.refresh)
    delete = _blocking(AsyncVolume.delete)
