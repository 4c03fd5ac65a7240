"""Volumes: named disks that outlive the sandboxes that mount them."""

import builtins
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar, Protocol, Self

from spacebox.client.files.file_tree import AsyncFileTree
from spacebox.client.results import VolumeInfo, volume_info
from spacebox.client.transport.api import Api, idempotency_header, segment
from spacebox.client.transport.io import AsyncIo, Io
from spacebox.model.errors import InvalidRequestError, NotFoundError
from spacebox.model.sandbox.spec import VolumeMode
from spacebox.model.volumes import PERMISSIONS


class _HasId(Protocol):
    @property
    def id(self) -> str: ...


# By mount path: a volume or its name, alone for the mode "rw", or else paired with a mode.
VolumesByPath = Mapping[str, str | _HasId | tuple[str | _HasId, VolumeMode]]


class AsyncVolumeFiles(AsyncFileTree):
    """A volume's files. Every path starts at its top, and `user` must be left out.

    New files belong to the owner of the top directory.
    """

    async def _mkdir_as_user(self, path: str, user: str | None) -> None:
        """An upload makes the directories itself, and each request may start a VM."""


class AsyncVolume:
    """A disk for `Sandbox.create(volumes={"/data": volume})`. It stays until it is deleted."""

    _io: ClassVar[Io] = AsyncIo()

    def __init__(self, api: Api, info: VolumeInfo) -> None:
        self.id = info.id
        self.name = info.name
        self.info = info
        self._api = api
        self._path = f"/volumes/{info.id}"
        self.files = AsyncVolumeFiles(api, self._path)

    def __repr__(self) -> str:
        return f"<Volume {self.name}>"

    @classmethod
    async def create(
        cls,
        name: str,
        *,
        size_mib: int | None = None,
        url: str | None = None,
        token: str | None = None,
    ) -> Self:
        """Create an empty volume, by default of 10 GiB. It uses only the space that is written."""
        return await cls._create(Api(cls._io, url, token), {"name": name, "size_mib": size_mib})

    @classmethod
    async def connect(cls, name: str, *, url: str | None = None, token: str | None = None) -> Self:
        """Get an existing volume by its name or its id."""
        api = Api(cls._io, url, token)
        info = volume_info(await api.call("GET", f"/volumes/{segment(name)}"))
        if info.state in ("deleting", "deleted"):
            raise NotFoundError(f"the volume {info.name} was deleted", resource="volume")
        return cls(api, info)

    @classmethod
    async def list(
        cls, *, url: str | None = None, token: str | None = None
    ) -> builtins.list[VolumeInfo]:
        """List the organization's volumes, oldest first."""
        api, found, after = Api(cls._io, url, token), [], None
        while True:
            page = await api.call("GET", "/volumes", query={"after": after})
            found += page["volumes"]
            if not (after := page["next_after"]):
                return list(map(volume_info, found))

    async def clone(self, name: str, *, size_mib: int | None = None) -> Self:
        """Make an independent copy, which may be larger. No sandbox may be writing this one."""
        return await self._create(
            self._api, {"name": name, "size_mib": size_mib, "from_volume": self.id}
        )

    async def resize(self, size_mib: int) -> None:
        """Grow the volume. A sandbox that is writing it has the space at once."""
        await _change(self._api, "PATCH", self._path, {"size_mib": size_mib})
        await self.refresh()

    async def refresh(self) -> VolumeInfo:
        """Read `info` again from the server."""
        self.info = volume_info(await self._api.call("GET", self._path))
        return self.info

    async def delete(self) -> None:
        """Delete the volume and its files. Snapshots and forks keep their own copies.

        It is not an error if it is already deleted.
        """
        with suppress(NotFoundError):
            await _change(self._api, "DELETE", self._path)

    @classmethod
    async def _create(cls, api: Api, body: dict[str, Any]) -> Self:
        operation = await _change(api, "POST", "/volumes", body)
        return cls(api, volume_info(await api.call("GET", f"/volumes/{operation['target_id']}")))


def mounts_body(volumes: VolumesByPath | None) -> list[dict[str, str]]:
    mounts = []
    for path, each in (volumes or {}).items():
        volume, mode = each if isinstance(each, tuple | list) and len(each) == 2 else (each, "rw")
        if mode not in PERMISSIONS:
            message = f"a volume's mode is rw, ro or cow, not {mode}"
            raise InvalidRequestError(message, field="volumes")
        if not isinstance(reference := getattr(volume, "id", volume), str):
            message = f"give {path} a volume or its name, alone or paired with a mode"
            raise InvalidRequestError(message, field="volumes")
        mounts.append({"volume_id": reference, "mount": path, "permissions": PERMISSIONS[mode]})
    return mounts


async def _change(api: Api, method: str, path: str, body: object = None) -> Any:
    return await api.call(method, path, body=body, headers=idempotency_header(), slow=True)
