"""The Connect protocol's streams, in JSON: a flag byte, a length, and a message."""

import json
import struct
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any, TypeVar

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError

from spacebox.api.common.json_limits import ValueCounter
from spacebox.model.errors import InvalidRequestError
from spacebox.model.sandbox.spec import MIB

M = TypeVar("M", bound=BaseModel)
Message = dict[str, Any]

STREAM = "application/connect+json"
# Room for the largest command, with every byte escaped.
MAX_MESSAGE_BYTES = 16 * MIB
_PREFIX = struct.Struct(">BI")
_END_OF_STREAM = 2


def frame(message: Message, flags: int = 0) -> bytes:
    text = json.dumps(message).encode()
    return _PREFIX.pack(flags, len(text)) + text


def last_frame(error: dict[str, str] | None = None) -> bytes:
    return frame({"error": error} if error else {}, _END_OF_STREAM)


async def messages(body: AsyncIterable[bytes], model: type[M]) -> AsyncIterator[M]:
    buffer = bytearray()
    async for piece in body:
        buffer += piece
        while len(buffer) >= _PREFIX.size:
            flags, size = _PREFIX.unpack_from(buffer)
            if flags or size > MAX_MESSAGE_BYTES:
                raise InvalidRequestError("a message must be uncompressed JSON of at most 16 MiB")
            if len(buffer) < (end := _PREFIX.size + size):
                break
            ValueCounter().add_within_limit(text := bytes(buffer[_PREFIX.size : end]))
            try:
                yield model.model_validate_json(text)
            except ValidationError as error:
                first = error.errors()[0]
                problem = {**first, "loc": ("body", *first["loc"])}
                raise RequestValidationError([problem]) from None
            del buffer[:end]
    if buffer:
        raise InvalidRequestError("the request ends in the middle of a message")


async def only_message(body: AsyncIterable[bytes], model: type[M]) -> M:
    found = [each async for each in messages(body, model)]
    if len(found) != 1:
        raise InvalidRequestError("the request must hold exactly one message")
    return found[0]
