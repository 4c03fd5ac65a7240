"""Errors as HTTP: flat on the management plane, nested on the data plane."""

import json
from collections.abc import Sequence
from typing import Any, NoReturn

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from spacebox.model.errors import InvalidRequestError, NotFoundError, SpaceboxError

DATA_PLANE = "/v1/sessions/"

# Pydantic's names for a value of the right type that breaks a limit: 400, not 422.
_LIMIT_ERRORS = {
    *("value_error", "too_long", "too_short", "string_too_long", "string_too_short"),
    *("string_pattern_mismatch", "greater_than_equal", "less_than_equal", "string_unicode"),
}


class Detail(BaseModel):
    key: str
    value: str


class Error(BaseModel):
    code: str
    message: str
    request_id: str | None
    retryable: bool
    details: list[Detail]


class DataPlaneCause(BaseModel):
    code: str
    message: str
    retryable: bool
    details: list[Detail] = []


class DataPlaneError(BaseModel):
    error: DataPlaneCause


def invalid(status: int, message: str, **details: str) -> InvalidRequestError:
    error = InvalidRequestError(message, **details)
    error.status = status
    return error


def translate(error: Exception) -> SpaceboxError | None:
    """Return E2B's form of an error, or None if the error is a bug of ours."""
    match error:
        case SpaceboxError():
            return error
        case HTTPException(status_code=404):
            return NotFoundError(
                "there is no such route; /openapi.json has the native ones", resource="route"
            )
        case HTTPException():
            cause = error.__cause__  # FastAPI wraps whatever reading the body raised.
            if isinstance(cause, SpaceboxError):
                return cause
            return invalid(error.status_code, str(error.detail))
        case RequestValidationError():
            return _invalid_field(error)
    return None


async def _reraise(_: Request, error: Exception) -> NoReturn:
    raise error


# In place of FastAPI's own handlers: the edge gives every error the same envelope.
RERAISE_HANDLERS: dict[Any, Any] = {HTTPException: _reraise, RequestValidationError: _reraise}


def details_of(error: SpaceboxError) -> list[dict[str, str]]:
    return [{"key": key, "value": value} for key, value in error.details.items()]


def data_plane_body(error: SpaceboxError) -> dict[str, Any]:
    code = error.code
    if code == "service_unavailable" and error.details.get("reason") == "not_ready":
        code = "not_ready"
    body = {"code": code, "message": error.message, "retryable": error.retryable}
    return body | ({"details": details_of(error)} if error.details else {})


def retry_headers(error: SpaceboxError) -> dict[str, str]:
    return {"retry-after": str(error.retry_after or 2)} if error.retryable else {}


def response_for(error: SpaceboxError, scope: Scope) -> Response:
    body: dict[str, Any] = {"error": data_plane_body(error)}
    if not scope["path"].startswith(DATA_PLANE):
        body = {
            "code": error.code,
            "message": error.message,
            "request_id": scope["state"]["request_id"],
            "retryable": error.retryable,
            "details": details_of(error),
        }
    headers = retry_headers(error)
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"
    return Response(json.dumps(body), error.status, headers, "application/json")


def _invalid_field(error: RequestValidationError) -> SpaceboxError:
    if isinstance(error.body, bytes):
        return invalid(415, "send the body as Content-Type: application/json")
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return invalid(400, f"the body is not valid JSON: {first['ctx']['error']}")
    source, *location = first["loc"]
    field = _field_path(location) or source
    broke_a_limit = first["type"] in _LIMIT_ERRORS and not field.startswith("network_policy")
    status = 400 if source != "body" or broke_a_limit else 422
    return invalid(status, f"{field}: {first['msg'].removeprefix('Value error, ')}", field=field)


def _field_path(location: Sequence[str | int]) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part[:128]}" for part in location)
    return "".join(parts).removeprefix(".")
