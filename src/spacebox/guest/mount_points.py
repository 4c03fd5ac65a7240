"""Gives a sandbox's user the directories that a mount needs."""

import os

from .files import trees
from .users import User


def make(path: str, user: User) -> None:
    """Make the directories on the way. Those in the user's home are the user's."""
    in_home = f"{path}/".startswith(f"{user.home}/")
    if in_home:
        os.makedirs(os.path.dirname(user.home), exist_ok=True)
    trees.make_directories(path, (user.uid, user.gid) if in_home else None)


def give_if_empty(path: str, user: User) -> None:
    if os.stat(path).st_uid != user.uid:
        with os.scandir(path) as entries:
            if next(entries, None) is None:
                os.chown(path, user.uid, user.gid)
