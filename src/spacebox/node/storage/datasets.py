"""A sandbox's datasets: read-only drives, each a hard link to the one copy on the host.

A base snapshot is taken with blank drives that are larger than any dataset. So one base serves
every dataset: the guest never learns a drive's true size, and its filesystem never reads past it.
"""

from itertools import zip_longest
from pathlib import Path

import structlog

from spacebox.host import files
from spacebox.images.assets import Assets
from spacebox.images.templates import IMAGE
from spacebox.model.errors import (
    ConflictError,
    ForbiddenError,
    InvalidRequestError,
    NotFoundError,
)
from spacebox.model.sandbox.spec import Mount
from spacebox.node.agent.client import Agent
from spacebox.node.storage.drives import DATASET_DRIVES

log = structlog.get_logger()

MAX_BYTES = 2**40
_UNUSED_BYTES = 4096

Mounts = tuple[Mount, ...]


def lay_out_blanks(directory: Path) -> None:
    for drive in DATASET_DRIVES:
        _blank(directory / drive, MAX_BYTES)


def lay_out(directory: Path, mounts: Mounts, assets: Assets) -> None:
    for drive, mount in zip_longest(DATASET_DRIVES if mounts else (), mounts):
        if mount is None:
            _blank(directory / drive, _UNUSED_BYTES)
        elif folder := assets.template(mount.key):
            files.link_or_copy(folder / IMAGE, directory / drive)
        else:
            raise NotFoundError(f"the dataset {mount.dataset} is gone", resource="dataset")


async def mount(agent: Agent, mounts: Mounts, *, required: bool) -> None:
    for drive, each in zip(DATASET_DRIVES, mounts, strict=False):
        try:
            await agent.call("mount", drive=drive, path=each.path)
        except (ConflictError, ForbiddenError, InvalidRequestError, NotFoundError) as error:
            if required:
                message = f"the dataset {each.dataset} can't be mounted: {error.message}"
                raise InvalidRequestError(message, field="datasets") from None
            log.warning("a dataset could not be mounted", dataset=each.dataset)


def _blank(path: Path, size: int) -> None:
    files.create_sparse(path, size)
    path.chmod(0o444)
