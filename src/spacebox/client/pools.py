"""Warm pools, for the server's operator."""

import builtins
from typing import ClassVar

from spacebox.client.results import PoolInfo, from_json
from spacebox.client.transport.api import Api, segment
from spacebox.client.transport.io import AsyncIo, Io

_POOLS = "/admin/api/v1/warm-pools"


class AsyncPools:
    """Pools of booted, paused VMs that make creates of one template and shape quick."""

    _io: ClassVar[Io] = AsyncIo()

    @classmethod
    async def set(
        cls,
        size: int,
        template: str = "seed",
        *,
        max_size: int | None = None,
        vcpu: int | None = None,
        memory_mib: int | None = None,
        disk_mib: int | None = None,
        url: str | None = None,
        token: str | None = None,
    ) -> PoolInfo:
        """Create or resize a pool. With `max_size`, it grows with demand up to that size."""
        body = {
            "template_name": template,
            "vcpu": vcpu,
            "memory_mib": memory_mib,
            "disk_mib": disk_mib,
        }
        path, sizes = _POOLS, {"target_ready_slots": size}
        if max_size is not None:
            path = "/admin/api/v1/warm-pool-policies"
            sizes = {"min_ready_slots": size, "max_ready_slots": max_size}
        return from_json(
            PoolInfo, await Api(cls._io, url, token).call("PUT", path, body=body | sizes)
        )

    @classmethod
    async def list(
        cls, *, url: str | None = None, token: str | None = None
    ) -> builtins.list[PoolInfo]:
        """List the server's pools."""
        return [
            from_json(PoolInfo, each) for each in await Api(cls._io, url, token).list_all(_POOLS)
        ]

    @classmethod
    async def delete(
        cls, pool_id: str, *, url: str | None = None, token: str | None = None
    ) -> None:
        """Delete a pool and the VMs that wait in it."""
        await Api(cls._io, url, token).call("DELETE", f"{_POOLS}/{segment(pool_id)}")
