import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from spacebox.api.native.sandboxes import snapshots


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "Periodic(interval=900, keep=4)"),
        ({"interval": "1.5m", "keep": 2}, "Periodic(interval=90.0, keep=2)"),
    ],
)
def test_a_snapshot_schedule_has_the_first_releases_fingerprint(monkeypatch, fields, text):
    """Otherwise a request that is retried across an upgrade is refused as a different one."""
    monkeypatch.setattr(snapshots, "accepted", AsyncMock())
    call = Mock(services=AsyncMock())
    asyncio.run(snapshots.enable_snapshots("id", call, snapshots.EnableSnapshots(**fields)))
    call.idempotency_key.assert_called_once_with(text)
