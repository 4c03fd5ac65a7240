"""Derives each call's wire format from a Protocol's annotations.

A request is the protocol's version, and then JSON: a scope, which says what the method is called
on, and the arguments by name. If one argument is a stream of bytes, its pieces follow, and then an
empty message. A reply is a tag and a value.
"""

import functools
import hashlib
import inspect
import json
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable
from dataclasses import dataclass, is_dataclass, make_dataclass
from enum import EnumType
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, TypeAdapter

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


@dataclass(frozen=True, kw_only=True)
class Method:
    name: str
    signature: inspect.Signature
    # A dataclass of the arguments that go in the request, and the name of the one that is a stream.
    arguments: type
    inflow: str | None
    streams: bool
    request: _Codec
    # None for bytes, which travel as they are.
    result: _Codec | None

    def reply(self, value: Any) -> bytes:
        return VALUE + (self.result.dump(value) if self.result else bytes(value))

    def outcome(self, reply: bytes) -> Any:
        if reply[:1] == ERROR:
            raise _decode_error(*json.loads(reply[1:]))
        return self.result.load(reply[1:])[0] if self.result else reply[1:]


@dataclass(frozen=True)
class Service:
    # Part of the path of each call, so it must not change when the protocol is renamed.
    name: str
    protocol: type
    scope: Any = None

    def path(self, peer: str) -> str:
        """Return its gRPC path. That has the peer's id, so a call to the wrong peer fails."""
        return f"{peer}.{self.name}"

    @functools.cached_property
    def methods(self) -> dict[str, Method]:
        found = inspect.getmembers(self.protocol, inspect.isfunction)
        return {name: self._read(name, each) for name, each in found if name[0] != "_"}

    def _read(self, name: str, function: Callable[..., Any]) -> Method:
        hints = get_type_hints(function)
        returned = hints.pop("return")
        inflow = next((n for n, hint in hints.items() if get_origin(hint) is AsyncIterable), None)
        arguments = make_dataclass(name, [each for each in hints.items() if each[0] != inflow])
        if streams := get_origin(returned) is AsyncGenerator:
            returned = get_args(returned)[0]
        request = _Codec(self.scope, arguments)
        result = None if returned is bytes else _Codec(returned)
        return Method(
            name=name,
            signature=inspect.signature(function),
            arguments=arguments,
            inflow=inflow,
            streams=streams,
            request=request,
            result=result,
        )


def version_of(services: Iterable[Service]) -> bytes:
    """Hash every method, argument and field, so that no change to one can go unnoticed."""
    shapes = [
        (service.name, _shape(service.scope), name, _shape(getattr(service.protocol, name)))
        for service in services
        for name in service.methods
    ]
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:16].encode()


def _shape(hint: Any) -> object:
    """Describe a method or a type by its names and values. Defaults count, as they are not sent."""
    if inspect.isfunction(hint) or is_dataclass(hint):
        hints = get_type_hints(hint).items()
        return {name: (_shape(each), getattr(hint, name, None)) for name, each in hints}
    if get_origin(hint) is Annotated:
        return _shape(get_args(hint)[0])
    if parts := get_args(hint):
        return list(map(_shape, parts))
    if isinstance(hint, EnumType):
        return list(map(str, hint))
    if isinstance(hint, type) and issubclass(hint, BaseModel):
        fields = hint.model_fields.items()
        return {
            each.alias or name: (_shape(each.annotation), each.default) for name, each in fields
        }
    return getattr(hint, "__name__", hint)


def error_reply(error: SpaceboxError) -> bytes:
    kind = next(each.__name__ for each in type(error).__mro__ if each in _ERRORS.values())
    return ERROR + json.dumps([kind, error.message, error.details]).encode()


def _decode_error(name: str, message: str, details: dict[str, str]) -> SpaceboxError:
    kind = _ERRORS.get(name, SpaceboxError)
    error = kind.__new__(kind)  # Some kinds take other arguments.
    SpaceboxError.__init__(error, message, **details)
    return error
