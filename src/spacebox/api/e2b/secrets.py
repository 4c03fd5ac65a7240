"""E2B's routes for secrets. None of them ever returns a value."""

import re
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query, Response
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from spacebox.api.common.context import Context, to_time
from spacebox.control.network.secrets import ID_PREFIX, Secret, Secrets
from spacebox.model.errors import InvalidRequestError
from spacebox.model.network.policy import SecretValue

router = APIRouter(prefix="/secrets")

NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")

_PAGE = 100
_LABELS, _KEY_BYTES, _LABEL_BYTES, _ALL_LABEL_BYTES = 32, 128, 1024, 8192


def _name(text: str) -> str:
    if not NAME.fullmatch(text) or text.lower().startswith(ID_PREFIX):
        raise ValueError(f"it must be 1 to 128 letters, digits, - or _, and not start {ID_PREFIX}")
    return text.lower()


def _check_labels(labels: dict[str, str]) -> dict[str, str]:
    sizes = [(len(key.encode()), len(value.encode())) for key, value in labels.items()]
    oversize = any(key > _KEY_BYTES or value > _LABEL_BYTES for key, value in sizes)
    if oversize or len(sizes) > _LABELS or sum(map(sum, sizes)) > _ALL_LABEL_BYTES:
        raise ValueError(
            f"it may have {_LABELS} entries, with keys of {_KEY_BYTES} bytes, values of "
            f"{_LABEL_BYTES}, and {_ALL_LABEL_BYTES} in all"
        )
    return labels


class SecretUpdate(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    value: SecretValue
    metadata: Annotated[dict[str, str], AfterValidator(_check_labels)] | None = None


class NewSecret(SecretUpdate):
    name: Annotated[str, AfterValidator(_name)]
    randomized: bool | None = Field(None, alias="randomizedPlaceholder")


async def _secrets(call: Context) -> Secrets:
    return call.services.secrets


Service = Annotated[Secrets, Depends(_secrets)]
Selector = Annotated[str, Path(pattern=r"^[ -~]{1,256}$")]


def _view(secret: Secret, *, placeholder: bool = True) -> dict[str, Any]:
    return {
        "secretID": ID_PREFIX + secret.credential_id,
        "name": secret.name,
        "currentVersion": secret.version,
        "metadata": secret.labels,
        "createdAt": to_time(secret.created_at),
        "updatedAt": to_time(secret.updated_at),
        "randomizedPlaceholder": False,
    } | ({"placeholder": f"${{e2b.secrets.{secret.name}}}"} if placeholder else {})


@router.post("", status_code=201)
async def create_secret(body: NewSecret, call: Context, secrets: Service) -> dict[str, Any]:
    if body.randomized:
        message = "randomizedPlaceholder is not offered; refer to the secret by its name"
        raise InvalidRequestError(message, field="randomizedPlaceholder")
    labels = body.metadata or {}
    return _view(await secrets.create(call.organization_id, body.name, body.value, labels))


@router.get("")
async def list_secrets(
    call: Context,
    secrets: Service,
    response: Response,
    limit: Annotated[int, Query(ge=1, le=_PAGE)] = _PAGE,
    after: Annotated[str, Query(alias="nextToken", pattern=f"^({NAME.pattern})?$")] = "",
) -> list[dict[str, Any]]:
    found = await secrets.page(call.organization_id, after, limit + 1)
    if len(found) > limit:
        response.headers["X-Next-Token"] = found[limit - 1].name
    return [_view(each) for each in found[:limit]]


@router.get("/{selector}")
async def get_secret(
    selector: Selector,
    call: Context,
    secrets: Service,
    placeholder: Annotated[bool, Query(alias="includePlaceholder")] = True,
) -> dict[str, Any]:
    return _view(await secrets.get(call.organization_id, selector), placeholder=placeholder)


@router.post("/{selector}")
async def update_secret(
    selector: Selector, body: SecretUpdate, call: Context, secrets: Service
) -> dict[str, Any]:
    updated = await secrets.update(call.organization_id, selector, body.value, body.metadata)
    return _view(updated, placeholder=False)


@router.delete("/{selector}", status_code=204)
async def delete_secret(selector: Selector, call: Context, secrets: Service) -> None:
    await secrets.delete(call.organization_id, selector)
