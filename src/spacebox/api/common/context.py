"""What routes take from a request, beside its body."""

import hashlib
import json
import re
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated

from fastapi import Depends, Request
from pydantic import BaseModel
from structlog.contextvars import bind_contextvars

from spacebox.control.accounts.keys import DEFAULT_ORGANIZATION
from spacebox.control.services import Services
from spacebox.model.accounts import Caller
from spacebox.model.errors import ForbiddenError, InvalidRequestError
from spacebox.model.ids import check_id, check_uuid, is_sandbox_name
from spacebox.model.operations import IdempotencyKey
from spacebox.model.records import check_session_id

MAX_WAIT_SECONDS = 300

_KEY = re.compile(r"[\t\x20-\x7e]{1,1024}")
_WAIT = re.compile(r"(?:^|[,;])\s*wait\s*=\s*\"?([0-9]{1,9})", re.IGNORECASE)
_DEADLINE = re.compile(
    r"(?:^|[,;])\s*deadline\s*=\s*\"?([0-9]{1,9}(?:\.[0-9]{1,9})?)", re.IGNORECASE
)
_ID_PREFIXES = {
    "sandbox_id": "sbx",
    "operation_id": "op",
    "snapshot_id": "snap",
    "job_id": "build",
}
_LAST_TIME = 253402300799  # The end of the year 9999.


def to_time(seconds: float) -> datetime:
    """A guest may report any time at all."""
    return datetime.fromtimestamp(min(max(seconds, 0), _LAST_TIME), UTC)


@dataclass(frozen=True)
class Call:
    request: Request
    services: Services
    last_event_id: int | None

    @property
    def organization_id(self) -> str:
        return str(self.request.state.organization_id)

    @property
    def caller(self) -> Caller:
        caller: Caller = self.request.state.caller
        return caller

    @property
    def wait(self) -> int:
        """The seconds that `Prefer: wait=N` asks for."""
        match = _WAIT.search(",".join(self.request.headers.getlist("prefer")))
        return min(int(match[1]), MAX_WAIT_SECONDS) if match else 0

    @property
    def deadline(self) -> float | None:
        """The `time.monotonic()` that `Prefer: deadline=SECONDS` names."""
        match = _DEADLINE.search(",".join(self.request.headers.getlist("prefer")))
        return time.monotonic() + float(match[1]) if match else None

    @property
    def wants_events(self) -> bool:
        return "text/event-stream" in self.request.headers.get("accept", "").lower()

    @property
    def lossless(self) -> bool:
        return "lossless" in ",".join(self.request.headers.getlist("prefer")).lower()

    async def id_of(self, name: str) -> str:
        sandbox_id = await self.services.sandboxes.id_of(self.organization_id, name)
        bind_contextvars(sandbox_id=sandbox_id)
        return sandbox_id

    def stored_key(self, route: str) -> str | None:
        """The request's Idempotency-Key, as it is stored for a request to `route`."""
        key = self.request.headers.get("idempotency-key")
        if key is None:
            return None
        if not _KEY.fullmatch(key):
            message = "Idempotency-Key must be 1 to 1024 printable ASCII characters"
            raise InvalidRequestError(message, field="Idempotency-Key")
        return _digest(self.organization_id, self.request.method, route, key)

    def idempotency_key(self, *content: object) -> IdempotencyKey | None:
        """The request's Idempotency-Key, if it has one, bound to `content` and the path."""
        if (key := self.stored_key(self.request.scope["route"].path)) is None:
            return None
        return IdempotencyKey(
            key=key,
            # Keyed, since the content may hold `env`.
            fingerprint=self.services.tokens.fingerprint(
                _digest(self.request.path_params, *content)
            ),
        )


def _digest(*parts: object) -> str:
    def canonical(value: object) -> object:
        if isinstance(value, BaseModel):
            return vars(value)
        assert isinstance(value, bytes)
        return hashlib.sha256(value).hexdigest()

    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=canonical).encode()).hexdigest()


def _last_event_id(request: Request) -> int | None:
    text = request.headers.get("last-event-id")
    if text is None:
        return None
    if not re.fullmatch(r"[0-9]{1,19}", text) or int(text) >= 2**63:
        message = "Last-Event-ID must be an integer from 0 to 2^63-1"
        raise InvalidRequestError(message, field="Last-Event-ID")
    return int(text)


async def _call(request: Request) -> Call:
    call = Call(request, request.app.state.services, _last_event_id(request))
    if (sandbox := request.path_params.get("sandbox_id")) and is_sandbox_name(sandbox):
        # FastAPI reads a route's own parameters only after this, so it sees the id.
        request.path_params["sandbox_id"] = await call.id_of(sandbox)
    for name, value in request.path_params.items():
        if name in _ID_PREFIXES:
            check_id(_ID_PREFIXES[name], value, name)
        elif name in ("process_id", "session_id"):
            check_session_id(value, name)
        elif name == "credential_id":
            check_uuid(value, name)
    return call


Context = Annotated[Call, Depends(_call)]


async def admin_only(call: Context) -> None:
    if not call.caller.admin:
        raise ForbiddenError("this needs an admin key")


async def operator_only(call: Context) -> None:
    if not (call.caller.admin and call.caller.organization.name == DEFAULT_ORGANIZATION):
        raise ForbiddenError(
            f"this needs an admin key of the organization `{DEFAULT_ORGANIZATION}`"
        )
