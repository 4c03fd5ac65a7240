"""Reads a Protocol's annotations into how each of its methods travels.

A request is JSON: a scope, which says what the method is called on, and the arguments. If one of
those is a stream of bytes, its pieces follow, and then an empty message. A reply is a tag and
a value.
"""

import functools
import inspect
import json
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from dataclasses import dataclass
from typing import Any, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, TypeAdapter

from spacebox.model import errors
from spacebox.model.errors import SpaceboxError

VALUE, ERROR, END = b"v", b"e", b"z"

_CONFIG = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
_ERRORS = {
    name: kind
    for name, kind in vars(errors).items()
    if isinstance(kind, type) and issubclass(kind, SpaceboxError)
}


class _Codec:
    def __init__(self, *types: Any) -> None:
        self._adapter: TypeAdapter[Any] = TypeAdapter(tuple[types], config=_CONFIG)  # type: ignore[valid-type]

    def dump(self, *values: Any) -> bytes:
        return self._adapter.dump_json(values, by_alias=True, exclude_defaults=True)

    def load(self, data: bytes) -> tuple[Any, ...]:
        values: tuple[Any, ...] = self._adapter.validate_json(data)
        return values


@dataclass(frozen=True)
class Method:
    name: str
    signature: inspect.Signature
    # The arguments that go in the request, and the one that is a stream.
    plain: list[str]
    inflow: str | None
    streams: bool
    request: _Codec
    # None for bytes, which travel as they are.
    result: _Codec | None

    def reply(self, value: Any) -> bytes:
        return VALUE + (self.result.dump(value) if self.result else bytes(value))

    def outcome(self, reply: bytes) -> Any:
        if reply[:1] == ERROR:
            raise _rebuilt(*json.loads(reply[1:]))
        return self.result.load(reply[1:])[0] if self.result else reply[1:]


@dataclass(frozen=True)
class Service:
    protocol: type
    scope: Any = None

    def path(self, peer: str) -> str:
        """With the peer's id in it, a call that reaches the wrong one finds no such method."""
        return f"{peer}.{self.protocol.__name__}"

    @functools.cached_property
    def methods(self) -> dict[str, Method]:
        found = inspect.getmembers(self.protocol, inspect.isfunction)
        return {name: self._read(name, each) for name, each in found if name[0] != "_"}

    def _read(self, name: str, function: Callable[..., Any]) -> Method:
        hints = get_type_hints(function)
        returned = hints.pop("return")
        inflow = next((n for n, hint in hints.items() if get_origin(hint) is AsyncIterable), None)
        plain = {n: hint for n, hint in hints.items() if n != inflow}
        if streams := get_origin(returned) is AsyncGenerator:
            returned = get_args(returned)[0]
        request = _Codec(self.scope, *plain.values())
        result = None if returned is bytes else _Codec(returned)
        signature = inspect.signature(function)
        return Method(name, signature, [*plain], inflow, streams, request, result)


def refusal(error: SpaceboxError) -> bytes:
    kind = next(each.__name__ for each in type(error).__mro__ if each in _ERRORS.values())
    return ERROR + json.dumps([kind, error.message, error.details]).encode()


def _rebuilt(name: str, message: str, details: dict[str, str]) -> SpaceboxError:
    kind = _ERRORS.get(name, SpaceboxError)
    error = kind.__new__(kind)  # Some kinds take other arguments.
    SpaceboxError.__init__(error, message, **details)
    return error
