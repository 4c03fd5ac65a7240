"""Shows an organization what one of its sandboxes may reach, and what it did."""

from collections.abc import AsyncIterator
from contextlib import suppress

import attrs

from spacebox.control.ownership import owned_sandbox
from spacebox.model.errors import NotFoundError
from spacebox.model.network.policy import NetworkPolicy
from spacebox.model.network.traffic import Contacts, EgressEvent
from spacebox.model.node import Node
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import sandboxes

_BATCH = 256
_RECHECK_SECONDS = 1


@attrs.frozen(kw_only=True)
class Egress:
    _database: Database
    _node: Node

    async def policy(self, organization_id: str, sandbox_id: str) -> NetworkPolicy:
        def read(tx: Transaction) -> NetworkPolicy:
            return sandboxes.get_policy(tx, owned_sandbox(tx, organization_id, sandbox_id).id)

        return await self._database.read(read)

    async def events(
        self, organization_id: str, sandbox_id: str, after: int, limit: int, wait: float = 0
    ) -> list[EgressEvent]:
        await self._database.read(owned_sandbox, organization_id, sandbox_id)
        return await self._node.egress_events(sandbox_id, after, limit, wait)

    async def follow(
        self, organization_id: str, sandbox_id: str, after: int
    ) -> AsyncIterator[EgressEvent]:
        """Yield a sandbox's egress events until it is deleted."""
        with suppress(NotFoundError):
            while True:
                for event in await self.events(
                    organization_id, sandbox_id, after, _BATCH, _RECHECK_SECONDS
                ):
                    after = event.sequence
                    yield event

    async def contacts(self, organization_id: str, sandbox_id: str) -> Contacts:
        await self._database.read(owned_sandbox, organization_id, sandbox_id)
        return await self._node.contacts(sandbox_id)
