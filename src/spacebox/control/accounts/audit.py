"""Shows an organization its audit trail, and takes the events that are no change of state."""

from typing import Any

import attrs

from spacebox.control.accounts.keys import DEFAULT_ORGANIZATION
from spacebox.model.audit import AuditEvent, AuditFilter, CredentialUse
from spacebox.model.network.policy import Destination, NetworkPolicy
from spacebox.model.records import Sandbox
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import accounts, audit, sandboxes, token_holders
from spacebox.util.context import ACTOR


@attrs.frozen(kw_only=True)
class Audit:
    _database: Database

    async def page(
        self, organization_id: str, only: AuditFilter, before: str | None, limit: int
    ) -> tuple[list[AuditEvent], str | None]:
        return await self._database.read(audit.page, organization_id, only, before, limit)

    async def record_credential_uses(self, uses: list[CredentialUse]) -> None:
        """Durably, since the node then forgets them."""

        def store(tx: Transaction) -> None:
            for each in uses:
                audit.record_use(tx, each)

        await self._database.write(store)

    async def record_token_issue(self, sandbox: Sandbox) -> None:
        """Record that the caller's key gets a token for the sandbox. Only the first time counts."""
        key_id = ACTOR.get().key_id or "unknown"

        def is_news(tx: Transaction) -> bool:
            exists = sandboxes.state_of(tx, sandbox.id)
            return bool(exists) and key_id not in token_holders.of(tx, sandbox.id)

        def store(tx: Transaction) -> None:
            if is_news(tx):
                token_holders.add(tx, sandbox.id, key_id)
                audit.record(tx, sandbox.organization_id, "token.issue", sandbox_id=sandbox.id)

        if await self._database.read(is_news):
            await self._database.write(store)


def record_for_operator(tx: Transaction, action: str, target: str, /, **details: Any) -> None:
    """Record an event that concerns the whole server, if any organization exists yet."""
    operator = accounts.ensure_organization(tx, DEFAULT_ORGANIZATION)
    audit.record(tx, operator, action, target, **details)


def policy_summary(policy: NetworkPolicy) -> dict[str, Any]:
    """Hosts and ids alone: a path, or a header's prefix, may be a secret."""

    def hosts(destinations: list[Destination]) -> list[str]:
        return [str(each.pattern or each.ip or each.cidr or "*") for each in destinations]

    return {
        "default_action": policy.egress.default_action,
        "allow": hosts(policy.egress.allow),
        "deny": hosts(policy.egress.deny),
        "proxy": policy.egress_proxy.host if policy.egress_proxy else None,
        "credentials": sorted(policy.reference_ids),
    }
