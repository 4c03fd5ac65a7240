"""Organizations and their limits."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import attrs

from spacebox.control.accounts import quotas
from spacebox.model.accounts import Organization, OrganizationLimits
from spacebox.model.errors import ConflictError, InvalidRequestError, NotFoundError
from spacebox.store.database import Database, Transaction
from spacebox.store.queries import accounts, audit

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
# A quota may be 0. A rate of 0 would have no time to name in Retry-After.
_LEAST = {"requests_per_second": 0.01, "burst": 1}
_MOST = 10**12


def check_name(text: str, field: str) -> str:
    if not _NAME.fullmatch(text):
        message = f"{field} must be 1 to 64 letters, digits, dots, dashes or underscores"
        raise InvalidRequestError(message, field=field)
    return text


@attrs.frozen(kw_only=True)
class Organizations:
    _database: Database

    async def create(self, name: str, limits: Mapping[str, Any]) -> Organization:
        def add(tx: Transaction) -> Organization:
            if accounts.organization_id(tx, check_name(name, "name")):
                raise ConflictError("there is an organization of this name already", field="name")
            return accounts.add_organization(tx, name, _changed(OrganizationLimits(), limits))

        return await self._database.write(add)

    async def get(self, name: str) -> Organization:
        return await self._database.read(_named, name)

    async def all(self) -> list[Organization]:
        return await self._database.read(accounts.all_organizations)

    async def usage(self, organization: Organization) -> quotas.Usage:
        return await self._database.read(quotas.usage_of, organization.id)

    async def set_limits(self, name: str, changes: Mapping[str, Any]) -> Organization:
        """Change the named limits. What is already over a new quota is left alone."""

        def change(tx: Transaction) -> Organization:
            organization = _named(tx, name)
            limits = _changed(organization.limits, changes)
            accounts.set_limits(tx, organization.id, limits)
            audit.record(tx, organization.id, "organization.set_limits", name, **vars(limits))
            return replace(organization, limits=limits)

        return await self._database.write(change)


def _named(tx: Transaction, name: str) -> Organization:
    if found := accounts.organization(tx, check_name(name, "organization")):
        return found
    raise NotFoundError("there is no such organization", resource="organization")


def _changed(before: OrganizationLimits, changes: Mapping[str, Any]) -> OrganizationLimits:
    for name, value in changes.items():
        if value is not None and not (least := _LEAST.get(name, 0)) <= value <= _MOST:
            raise InvalidRequestError(f"{name} must be from {least} to 10^12", field=name)
    limits = replace(before, **changes)
    if limits.requests_per_second is not None:
        return limits
    if changes.get("burst") is not None:
        raise InvalidRequestError("burst needs requests_per_second", field="burst")
    return replace(limits, burst=None)
