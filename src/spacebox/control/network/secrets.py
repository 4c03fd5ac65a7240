"""Credentials that go by a name. Where one is selected, `sec_` and its id will do as well."""

from collections.abc import Collection

import attrs

from spacebox.control.accounts.revocations import shield_from_revocation
from spacebox.control.network.credentials import Credentials, Draft
from spacebox.model.errors import ConflictError, NotFoundError
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import audit, credentials
from spacebox.store.queries.credentials import Secret
from spacebox.util.vault import Vault

__all__ = ["ID_PREFIX", "Secret", "Secrets"]

ID_PREFIX = "sec_"


@attrs.frozen(kw_only=True)
class Secrets:
    _database: Database
    _vault: Vault
    _credentials: Credentials

    async def create(
        self, organization_id: str, name: str, value: str, labels: dict[str, str]
    ) -> Secret:
        def store(tx: Transaction) -> Secret:
            if credentials.find_named(tx, organization_id, name):
                raise ConflictError(f"there is a secret named {name} already", field="name")
            draft = Draft(value)
            self._credentials.add(tx, organization_id, [draft], ephemeral=False)
            credentials.add_name(tx, organization_id, draft.id, name, labels)
            audit.record(tx, organization_id, "credential.name", draft.id, name=name)
            return _selected(tx, organization_id, name)

        return await self._database.write(store)

    async def get(self, organization_id: str, selector: str) -> Secret:
        return await self._database.read(_selected, organization_id, selector)

    async def page(self, organization_id: str, after: str, limit: int) -> list[Secret]:
        """List secrets, in the order of their names."""
        return await self._database.read(credentials.page_named, organization_id, after, limit)

    async def credential_ids(self, organization_id: str, names: Collection[str]) -> dict[str, str]:
        """Return the credential id of each named secret that exists."""

        def look_up(tx: Transaction) -> dict[str, str]:
            found = (credentials.find_named(tx, organization_id, name) for name in names)
            return {each.name: each.credential_id for each in found if each}

        return await self._database.read(look_up) if names else {}

    async def update(
        self, organization_id: str, selector: str, value: str, labels: dict[str, str] | None
    ) -> Secret:
        """Returns once no new request can carry the old value."""

        def store(tx: Transaction) -> Secret:
            credential_id = _selected(tx, organization_id, selector).credential_id
            credentials.reseal(tx, credential_id, self._vault.seal(value, credential_id))
            if labels is not None:
                credentials.relabel(tx, credential_id, labels)
            return _selected(tx, organization_id, selector)

        shield_from_revocation()
        updated = await self._database.write(store)
        await self._credentials.enforce(updated.credential_id)
        return updated

    async def delete(self, organization_id: str, selector: str) -> None:
        """Delete a secret, even if it is in use. Requests that would carry it are then denied."""

        def erase(tx: Transaction) -> str:
            credential_id = _selected(tx, organization_id, selector).credential_id
            credentials.reseal(tx, credential_id, None)
            return credential_id

        shield_from_revocation()
        await self._credentials.enforce(await self._database.write(erase))


def _selected(tx: Transaction, organization_id: str, selector: str) -> Secret:
    key = selector.lower()
    found = credentials.find_named(
        tx, organization_id, key.removeprefix(ID_PREFIX), by_id=key.startswith(ID_PREFIX)
    )
    if found is None:
        raise NotFoundError("there is no such secret", resource="secret")
    return found
