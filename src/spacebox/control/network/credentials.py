"""An organization's secrets. A value goes in, and comes out only towards a gateway."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import attrs

from spacebox.control.accounts import quotas
from spacebox.control.accounts.revocations import shield_from_revocation
from spacebox.control.network.policies import Policies
from spacebox.model.errors import (
    FailedPreconditionError,
    IdempotencyConflictError,
    NotFoundError,
    OutageError,
)
from spacebox.model.ids import new_uuid
from spacebox.model.records import Credential
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import credentials
from spacebox.util.vault import Vault

MAX_CREDENTIALS = 100_000


@dataclass(frozen=True)
class Draft:
    """A credential whose id can be put in a policy before it is stored."""

    value: str = field(repr=False)
    hosts: list[str] | None = None
    id: str = field(default_factory=new_uuid)


@attrs.frozen(kw_only=True)
class Credentials:
    _database: Database
    _vault: Vault
    _policies: Policies

    async def create(
        self,
        organization_id: str,
        request_id: str,
        value: str,
        hosts: list[str] | None,
        *,
        ephemeral: bool,
    ) -> Credential:
        now = time.time()
        new = Credential(
            id=new_uuid(),
            organization_id=organization_id,
            request_id=request_id,
            hosts=hosts,
            ephemeral=ephemeral,
            created_at=now,
            updated_at=now,
        )
        fingerprint = self._vault.fingerprint(
            json.dumps([organization_id, request_id, value, hosts, ephemeral])
        )

        def store(tx: Transaction) -> Credential:
            if earlier := credentials.by_request(tx, organization_id, request_id):
                if earlier[1] != fingerprint:
                    message = "the request_id was used for a different credential"
                    raise IdempotencyConflictError(message, field="request_id")
                return earlier[0]
            _check_room(tx, organization_id, 1)
            quotas.check_record(tx, organization_id, len(value))
            credentials.insert(tx, new, fingerprint, self._vault.seal(value, new.id))
            return new

        return await self._database.write(store)

    def add(
        self, tx: Transaction, organization_id: str, drafts: Sequence[Draft], *, ephemeral: bool
    ) -> None:
        _check_room(tx, organization_id, len(drafts))
        quotas.check_record(tx, organization_id, sum(len(each.value) for each in drafts))
        now = time.time()
        for each in drafts:
            new = Credential(
                id=each.id,
                organization_id=organization_id,
                request_id=each.id,
                hosts=each.hosts,
                ephemeral=ephemeral,
                created_at=now,
                updated_at=now,
            )
            credentials.insert(tx, new, "", self._vault.seal(each.value, each.id))

    async def add_ephemeral(self, organization_id: str, drafts: Sequence[Draft]) -> None:
        if drafts:
            await self._database.write(
                lambda tx: self.add(tx, organization_id, drafts, ephemeral=True)
            )

    async def get(self, organization_id: str, credential_id: str) -> Credential:
        return await self._database.read(_owned, organization_id, credential_id)

    async def page(self, organization_id: str, before: str | None, limit: int) -> list[Credential]:
        return await self._database.read(credentials.page, organization_id, before, limit)

    async def rotate(self, organization_id: str, credential_id: str, value: str) -> Credential:
        """Returns once no new request can carry the old value."""

        def store(tx: Transaction) -> Credential:
            _owned(tx, organization_id, credential_id)
            credentials.reseal(tx, credential_id, self._vault.seal(value, credential_id))
            return _owned(tx, organization_id, credential_id)

        shield_from_revocation()
        rotated = await self._database.write(store)
        await self.enforce(credential_id)
        return rotated

    async def enforce(self, credential_id: str) -> None:
        """Give what is stored now to each sandbox that uses it."""
        outage = None
        for sandbox_id in await self._database.read(credentials.users_of, credential_id):
            try:
                await self._policies.enforce(sandbox_id)
            except OutageError as error:  # One node that is away must not keep it from the others.
                outage = error
        if outage:
            raise outage

    async def delete(self, organization_id: str, credential_id: str) -> None:
        def erase(tx: Transaction) -> None:
            _owned(tx, organization_id, credential_id)
            if users := credentials.users_of(tx, credential_id):
                message = f"the credential is in the network policy of {users[0]}"
                raise FailedPreconditionError(message, reason="credential_in_use")
            credentials.reseal(tx, credential_id, None)

        await self._database.write(erase)


def _check_room(tx: Transaction, organization_id: str, wanted: int) -> None:
    if credentials.count(tx, organization_id) + wanted > MAX_CREDENTIALS:
        message = f"the organization has its limit of {MAX_CREDENTIALS} credentials"
        raise FailedPreconditionError(message, resource="credential")


def _owned(tx: Transaction, organization_id: str, credential_id: str) -> Credential:
    if found := credentials.get(tx, organization_id, credential_id):
        return found
    raise NotFoundError("there is no such credential", resource="credential")
