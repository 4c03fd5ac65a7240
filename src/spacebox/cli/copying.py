"""Copying files between this machine and a sandbox."""

import os
import posixpath
import re
from pathlib import Path
from typing import TYPE_CHECKING

from spacebox.cli.options import (
    User,
    sandbox_class,
)
from spacebox.model.errors import InvalidRequestError, NotFoundError

if TYPE_CHECKING:
    from spacebox import Sandbox

_REMOTE = re.compile(r"(sbx_[^:/]+):(.*)", re.DOTALL)


def cp(source: str, destination: str, user: User = None) -> None:
    """Copy a file or directory in or out. One side is SANDBOX:PATH.

    As with cp, a destination that is a directory receives the source under its own name. To copy
    only a directory's contents, end the source with /.
    """
    outward, inward = _REMOTE.fullmatch(source), _REMOTE.fullmatch(destination)
    if outward and not inward:
        target = Path(destination)
        if target.is_dir() or destination.endswith(("/", os.sep)):
            target /= _own_name(outward[2])
        sandbox_class().connect(outward[1]).files.download(outward[2] or ".", target, user=user)
    elif inward and not outward:
        box, path = sandbox_class().connect(inward[1]), inward[2] or "."
        if path.endswith("/") or _is_directory(box, path, user):
            path = posixpath.join(path, _own_name(source.replace(os.sep, "/")))
        box.files.upload(source, path, user=user)
    else:
        raise InvalidRequestError("exactly one of the two paths must be SANDBOX:PATH")


def _own_name(path: str) -> str:
    name = posixpath.basename(path.rstrip("/"))
    return "" if name in (".", "..") else name


def _is_directory(box: "Sandbox", path: str, user: str | None) -> bool:
    try:
        return box.files.stat(f"{path}/", user=user).file_type == "directory"
    except (NotFoundError, InvalidRequestError):
        return False
