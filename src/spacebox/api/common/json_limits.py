"""Bounds the values in a JSON body before it is parsed.

Two bytes make a value, which takes a hundred to hold, and a thousand if it is a mistake.
"""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spacebox.api.common import errors

MAX_VALUES = 50_000


class ValueCounter:
    """Counts the commas and opening brackets outside strings, wherever the text is cut."""

    def __init__(self) -> None:
        self.values = 0
        self._in_string = self._escaping = self._wide = False

    def add(self, piece: bytes) -> None:
        # In UTF-16 and UTF-32, which the parser takes too, a quote's byte may be no quote.
        self._wide |= b"\0" in piece
        if not self._wide:
            piece = (b"\\" * self._escaping + piece).replace(b"\\\\", b"")
            self._escaping = piece.endswith(b"\\")
            parts = piece.replace(b'\\"', b"").split(b'"')
            piece = b"".join(parts[self._in_string :: 2])
            self._in_string ^= len(parts) % 2 == 0
        self.values += sum(map(piece.count, (b",", b"[", b"{")))

    def add_within_limit(self, piece: bytes) -> None:
        self.add(piece)
        if self.values > MAX_VALUES:
            raise errors.invalid(413, f"the body holds more than {MAX_VALUES} JSON values")


class JsonLimits:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        counter = ValueCounter()

        async def receive_within_limit() -> Message:
            message = await receive()
            # The route is known by the time that it reads. Those that stream have no such field.
            if getattr(scope.get("route"), "body_field", None):
                counter.add_within_limit(message.get("body", b""))
            return message

        await self._app(scope, receive_within_limit, send)
