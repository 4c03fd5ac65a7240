"""Requests that take effect once, however often a client or a restarted server sends them."""

from collections.abc import Callable

from .requests import Header, RefusalError, Request

_REMEMBERED = 4096


class _Outcome:
    def __init__(self, fingerprint: str) -> None:
        self.fingerprint = fingerprint
        self.result: Header | None = None
        self.waiting: list[Request] = []


class Once:
    def __init__(self) -> None:
        self._outcomes: dict[str, _Outcome] = {}

    def run(self, request: Request, handle: Callable[[Request], None], *, replay: bool) -> None:
        """Without `replay` the work is safe to repeat, and only a reused key is caught."""
        if not (once := request.args.get("once")):
            handle(request)
            return
        key = once["key"]
        known = self._outcomes.get(key)
        if known and known.fingerprint != once["fingerprint"]:
            message = "the idempotency key was used for a different request"
            raise RefusalError("idempotency_conflict", message)
        if known and known.result is None:
            known.waiting.append(request)
        elif known and replay:
            request.reply(known.result)
        else:
            self._first(key, _Outcome(once["fingerprint"]), request, handle)

    def _first(
        self, key: str, outcome: _Outcome, request: Request, handle: Callable[[Request], None]
    ) -> None:
        if len(self._outcomes) >= _REMEMBERED:
            del self._outcomes[next(iter(self._outcomes))]
        self._outcomes[key] = outcome

        def respond(header: Header, data: bytes) -> None:
            outcome.result = header
            if "error" in header:  # Nothing happened, so a retry may try again.
                self._outcomes.pop(key, None)
            for waiter in (request, *outcome.waiting):
                waiter.respond(header, data)
            outcome.waiting.clear()

        shared = Request(request.args, request.data, respond)
        try:
            handle(shared)
        except Exception as error:
            shared.fail(error)
