"""File requests that are confined to one volume. `top` is where that is mounted."""

import os

from ..requests import RequestError
from ..users import User

# These act on a symbolic link itself. Any other request follows it.
_ON_LINKS = ("stat", "remove", "rename")


def owner_of(top: str) -> User:
    """New files belong to the owner of the volume's top directory, and all files can be reached."""
    if not os.path.ismount(top := os.path.realpath(top)):
        raise RequestError("conflict", "the sandbox that holds the volume has unmounted it")
    uid, gid = (status := os.stat(top)).st_uid, status.st_gid
    return User(str(uid), uid, gid, [gid], home=top, shell="", privileged=True)


def check_inside(path: str, top: str, operation: str) -> None:
    if path == top:
        if operation in ("remove", "rename"):
            message = f"can't {operation} the volume's top directory; name what is in it"
            raise RequestError("invalid_request", message, field="path")
        return
    followed = os.path.dirname(path) if operation in _ON_LINKS else path
    real, real_top = os.path.realpath(followed), os.path.realpath(top)
    if os.path.commonpath([real, real_top]) != real_top:
        message = f"{path.removeprefix(top)} leads out of the volume, by a symbolic link"
        raise RequestError("invalid_request", message, field="path")
