"""Routes for organizations and keys: any key's view, an admin's keys, and the operator's all."""

from datetime import datetime
from typing import Self

from fastapi import APIRouter, Depends, Response
from pydantic import BaseModel, ConfigDict, Field

from spacebox.api.common.context import Call, Context, admin_only, operator_only, to_time
from spacebox.api.native.paging import Page, Paging, Window
from spacebox.control.accounts.quotas import Usage
from spacebox.model import accounts

router = APIRouter(tags=["organizations"])

_KEYS, _ALL = "/admin/api/v1/keys", "/admin/api/v1/organizations"
_ONE = _ALL + "/{organization}"
_ADMIN, _OPERATOR = [Depends(admin_only)], [Depends(operator_only)]


class _Strict(BaseModel):
    """A misspelt limit must not pass for none."""

    model_config = ConfigDict(strict=True, extra="forbid")


class OrganizationLimits(_Strict):
    """Null is no limit."""

    sandboxes: int | None = None
    vcpu: int | None = None
    memory_mib: int | None = None
    storage_mib: int | None = None
    requests_per_second: float | None = None
    burst: int | None = None


class CreateOrganization(_Strict):
    name: str
    limits: OrganizationLimits = Field(default_factory=OrganizationLimits)


class CreateKey(_Strict):
    name: str = "key"
    admin: bool = False


class Organization(BaseModel):
    id: str
    name: str
    created_at: datetime
    limits: OrganizationLimits
    usage: Usage


class Key(BaseModel):
    id: str
    organization: str
    name: str
    admin: bool
    created_at: datetime
    revoked_at: datetime | None

    @classmethod
    def of(cls, key: accounts.ApiKey, **more: str) -> Self:
        revoked_at = None if key.revoked_at is None else to_time(key.revoked_at)
        times = {"created_at": to_time(key.created_at), "revoked_at": revoked_at}
        return cls.model_validate(vars(key) | times | more)


class NewKey(Key):
    secret: str = Field(description="Shown only this once.")


async def _view(call: Call, organization: accounts.Organization) -> Organization:
    return Organization(
        id=organization.id,
        name=organization.name,
        created_at=to_time(organization.created_at),
        limits=OrganizationLimits(**vars(organization.limits)),
        usage=await call.services.organizations.usage(organization),
    )


async def _keys(call: Call, owner: accounts.Organization, window: Window) -> Page[Key]:
    found = await call.services.keys.all(owner.name)
    return window.page_of_all([Key.of(each) for each in found], lambda key: key.id)


async def _new_key(
    call: Call, owner: accounts.Organization, body: CreateKey, response: Response
) -> NewKey:
    key, secret = await call.services.keys.create(owner.name, body.name, admin=body.admin)
    response.headers["cache-control"] = "no-store"
    return NewKey.of(key, secret=secret)


@router.get("/v1/organization", operation_id="getOwnOrganization")
async def get_own_organization(call: Context) -> Organization:
    """The key's organization, with its limits and what it uses."""
    return await _view(call, call.caller.organization)


@router.get(_KEYS, dependencies=_ADMIN, operation_id="listKeys")
async def list_keys(call: Context, window: Paging) -> Page[Key]:
    return await _keys(call, call.caller.organization, window)


@router.post(_KEYS, dependencies=_ADMIN, status_code=201, operation_id="createKey")
async def create_key(body: CreateKey, call: Context, response: Response) -> NewKey:
    return await _new_key(call, call.caller.organization, body, response)


@router.delete(_KEYS + "/{key_id}", dependencies=_ADMIN, status_code=204, operation_id="revokeKey")
async def revoke_key(key_id: str, call: Context) -> None:
    await call.services.keys.revoke(key_id, call.caller.organization.name)


@router.get(_ALL, dependencies=_OPERATOR, operation_id="listOrganizations")
async def list_organizations(call: Context, window: Paging) -> Page[Organization]:
    page = window.page_of_all(await call.services.organizations.all(), lambda each: each.id)
    return Page(data=[await _view(call, each) for each in page.data], next_cursor=page.next_cursor)


@router.post(_ALL, dependencies=_OPERATOR, status_code=201, operation_id="createOrganization")
async def create_organization(body: CreateOrganization, call: Context) -> Organization:
    return await _view(
        call, await call.services.organizations.create(body.name, body.limits.model_dump())
    )


@router.get(_ONE, dependencies=_OPERATOR, operation_id="getOrganization")
async def get_organization(organization: str, call: Context) -> Organization:
    return await _view(call, await call.services.organizations.get(organization))


@router.patch(_ONE + "/limits", dependencies=_OPERATOR, operation_id="setOrganizationLimits")
async def set_limits(organization: str, body: OrganizationLimits, call: Context) -> Organization:
    """A limit that is left out stays as it is, and null lifts it."""
    changes = body.model_dump(exclude_unset=True)
    return await _view(call, await call.services.organizations.set_limits(organization, changes))


@router.get(_ONE + "/keys", dependencies=_OPERATOR, operation_id="listOrganizationKeys")
async def list_organization_keys(organization: str, call: Context, window: Paging) -> Page[Key]:
    return await _keys(call, await call.services.organizations.get(organization), window)


@router.post(
    _ONE + "/keys", dependencies=_OPERATOR, status_code=201, operation_id="createOrganizationKey"
)
async def create_organization_key(
    organization: str, body: CreateKey, call: Context, response: Response
) -> NewKey:
    return await _new_key(call, await call.services.organizations.get(organization), body, response)


@router.delete(
    _ONE + "/keys/{key_id}",
    dependencies=_OPERATOR,
    status_code=204,
    operation_id="revokeOrganizationKey",
)
async def revoke_organization_key(organization: str, key_id: str, call: Context) -> None:
    await call.services.keys.revoke(
        key_id, (await call.services.organizations.get(organization)).name
    )
