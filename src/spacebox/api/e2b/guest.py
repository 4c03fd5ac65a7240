"""What the routes into a guest take from a request: its sandbox, by that sandbox's token."""

import base64
import binascii
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request, Response
from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from spacebox.api.e2b import connect, errors
from spacebox.api.native.streaming import KeptAlive
from spacebox.control.ports import TokenKind
from spacebox.control.services import Services
from spacebox.model.errors import InvalidRequestError, SpaceboxError, UnauthorizedError
from spacebox.model.node import Files, Processes
from spacebox.model.records import Sandbox

_HEADERS: dict[TokenKind, str] = {"sat": "x-access-token", "trf": "e2b-traffic-access-token"}
# Of envd, and of the code interpreter.
_OUR_PORTS = ("49983", "49999")


class Camel(BaseModel):
    # Only a string that has a limit is checked for being valid Unicode.
    model_config = ConfigDict(
        alias_generator=to_camel, populate_by_name=True, str_max_length=connect.MAX_MESSAGE_BYTES
    )


@dataclass(frozen=True)
class GuestCall:
    request: Request
    services: Services
    sandbox: Sandbox

    @property
    def user(self) -> str | None:
        scheme, _, login = self.request.headers.get("authorization", "").partition(" ")
        try:
            name = base64.b64decode(login).decode() if scheme.lower() == "basic" else ""
        except (binascii.Error, ValueError):
            raise InvalidRequestError("Authorization must be Basic, with a user's name") from None
        return name.partition(":")[0][:64] or None

    @property
    def environment(self) -> dict[str, str]:
        """Given with each command, so that a fork's are its own."""
        spec = self.sandbox.spec
        return {"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": spec.id, "E2B_TEMPLATE_ID": spec.template}

    async def files(self) -> Files:
        return await self.services.access.files(self.sandbox.organization_id, self.sandbox.id)

    async def processes(self) -> Processes:
        return await self.services.access.processes(self.sandbox)


def from_home(path: str) -> str:
    """On this API a relative path starts at the user's home, whatever the working directory."""
    return path if path.startswith(("/", "~/")) or path == "~" else f"~/{path}"


def check_token(request: Request, *kinds: TokenKind) -> str:
    """The id of the sandbox that the request has a token for."""
    ports, headers = request.app.state.services.ports, request.headers
    sandbox_id = headers.get("e2b-sandbox-id", "")
    if not any(ports.is_token(sandbox_id, each, headers.get(_HEADERS[each], "")) for each in kinds):
        raise UnauthorizedError("send E2b-Sandbox-Id, and that sandbox's token as X-Access-Token")
    if headers.get("e2b-sandbox-port") not in (None, *_OUR_PORTS):
        raise errors.not_offered("reaching a port by E2b-Sandbox-Port; use the port's own host")
    return sandbox_id


async def admit(request: Request, *kinds: TokenKind) -> GuestCall:
    services: Services = request.app.state.services
    sandbox = await services.sandboxes.get_any(check_token(request, *kinds))
    await services.keys.rates.count_keyless(sandbox.organization_id)
    return GuestCall(request, services, sandbox)


async def _guest(request: Request) -> GuestCall:
    return await admit(request, "sat")


Guest = Annotated[GuestCall, Depends(_guest)]


async def rpc_frames(
    messages: AsyncGenerator[connect.Message, None],
) -> AsyncGenerator[bytes, None]:
    try:
        async with aclosing(messages):
            async for message in messages:
                yield connect.frame(message)
    except SpaceboxError as error:
        if errors.is_gone(error):
            raise  # The connection is cut, which makes an SDK ask whether the sandbox lives.
        yield connect.last_frame(errors.as_connect(error))
    else:
        yield connect.last_frame()


def rpc_stream(
    messages: AsyncGenerator[connect.Message, None], keepalive: connect.Message
) -> Response:
    return KeptAlive(rpc_frames(messages), connect.STREAM, connect.frame(keepalive))
