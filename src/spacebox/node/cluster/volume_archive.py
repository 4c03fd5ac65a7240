"""Volumes in the cluster's storage, where each version is a bundle."""

from dataclasses import dataclass
from pathlib import Path

from spacebox.blobs.transfers import Transfers
from spacebox.model.cluster import VOLUMES


@dataclass(frozen=True)
class StoredVolumes:
    transfers: Transfers

    async def fetch(self, volume_id: str, version: int, folder: Path) -> None:
        await self.transfers.fetch(f"{VOLUMES}{volume_id}/{version}", folder)

    async def publish(self, volume_id: str, version: int, folder: Path) -> None:
        await self.transfers.publish(f"{VOLUMES}{volume_id}/{version}", folder)
