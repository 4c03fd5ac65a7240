"""Answers the host's requests during a build."""

from collections.abc import Callable
from functools import partial

from ..files import archives
from ..files.transfers import Transfer
from ..loop import Loop
from ..platform import Root
from ..requests import Header, Request
from . import copy, saved_directories
from .layers import LayerTracker
from .steps import StepEnvironment


class BuildHandlers:
    def __init__(self, loop: Loop, root: Root) -> None:
        self._loop = loop
        self._root = root
        self._layers = LayerTracker(root.upper_directory)
        self._step = StepEnvironment(root.scratch)

    def handlers(self) -> dict[str, Callable[[Request], None]]:
        return {
            "mark": partial(self._in_thread, lambda _: self._layers.mark()),
            "match": partial(self._in_thread, copy.match),
            "restore_directories": partial(self._in_thread, self._restore_directories),
            "open_storage": partial(self._at_once, self._step.open_storage),
            "step_mount": partial(self._at_once, self._step.mount),
            "step_offline": partial(self._at_once, self._step.go_offline),
            "step_end": partial(self._at_once, self._step.end),
        }

    def open_transfer(self, path: str, args: Header) -> Transfer:
        if args["build"] == "place":
            return copy.open_placement(path, args)
        if args["build"] == "gather":
            return archives.TarDownload(partial(copy.gather, args))
        whole_disk = args["build"] == "disk"
        return archives.TarDownload(self._pack_disk if whole_disk else self._layers.pack)

    def _pack_disk(self, packer: archives.Packer) -> None:
        """Nothing has been marked, so the layer has all that is on the disk."""
        self._layers.pack(packer)
        saved_directories.save(self._root.plain_directories(), packer)

    def _restore_directories(self, _: Header) -> None:
        saved_directories.restore(self._root.plain_directories())

    def _in_thread(self, work: Callable[[Header], Header | None], request: Request) -> None:
        self._loop.run_in_thread(request, partial(work, request.args))

    def _at_once(self, work: Callable[[Header], None], request: Request) -> None:
        work(request.args)
        request.reply()
