"""Routes for secrets. None of them ever returns a value."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from spacebox.api.common.context import Context, to_time
from spacebox.api.common.fields import refuse
from spacebox.api.native.paging import Page, Paging
from spacebox.model import records
from spacebox.model.network.policy import Pattern, SecretValue

router = APIRouter(prefix="/v1/credential-references", tags=["credentials"])

_ONLY_STORED = 'AWS Secrets Manager is not offered; use provider "stored" with a value'


class NewValue(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    value: SecretValue


class CreateCredential(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    provider: Annotated[
        Literal["stored", "aws_secrets_manager"],
        refuse(_ONLY_STORED, lambda name: name == "stored"),
    ]
    secret_arn: Annotated[Any, refuse(_ONLY_STORED)] = None
    request_id: Annotated[str, Field(pattern=r"^[ -~]{1,256}$")]
    value: SecretValue
    hosts: Annotated[list[Pattern], Field(min_length=1, max_length=100)] | None = None
    # Deleted along with its last use, or within two hours if it is never used.
    ephemeral: bool = False


class Credential(BaseModel):
    credential_reference_id: str
    provider: Literal["stored"] = "stored"
    request_id: str
    hosts: list[str] | None
    ephemeral: bool
    created_at: datetime
    updated_at: datetime

    @classmethod
    def of(cls, credential: records.Credential) -> Self:
        return cls(
            credential_reference_id=credential.id,
            request_id=credential.request_id,
            hosts=credential.hosts,
            ephemeral=credential.ephemeral,
            created_at=to_time(credential.created_at),
            updated_at=to_time(credential.updated_at),
        )


@router.post("", status_code=201, operation_id="createCredentialReference")
async def create_credential(body: CreateCredential, call: Context) -> Credential:
    created = await call.services.credentials.create(
        call.organization_id, body.request_id, body.value, body.hosts, ephemeral=body.ephemeral
    )
    return Credential.of(created)


@router.get("", operation_id="listCredentialReferences")
async def list_credentials(call: Context, window: Paging) -> Page[Credential]:
    found = await call.services.credentials.page(
        call.organization_id, window.after, window.limit + 1
    )
    return window.page(list(map(Credential.of, found)), lambda each: each.credential_reference_id)


@router.get("/{credential_id}", operation_id="getCredentialReference")
async def get_credential(credential_id: str, call: Context) -> Credential:
    return Credential.of(await call.services.credentials.get(call.organization_id, credential_id))


@router.put("/{credential_id}", operation_id="rotateCredentialReference")
async def rotate_credential(credential_id: str, body: NewValue, call: Context) -> Credential:
    """Running sandboxes use the new value from their next request."""
    service = call.services.credentials
    return Credential.of(await service.rotate(call.organization_id, credential_id, body.value))


@router.delete("/{credential_id}", status_code=204, operation_id="deleteCredentialReference")
async def delete_credential(credential_id: str, call: Context) -> None:
    await call.services.credentials.delete(call.organization_id, credential_id)
