"""A request from the host, and the ways that it can be refused."""

import errno
import sys
import traceback
from collections.abc import Callable
from typing import Any

Header = dict[str, Any]
Respond = Callable[[Header, bytes], None]

_REMEMBERED = 4096


class RefusalError(Exception):
    """`code` and `details` are those of the public API."""

    def __init__(self, code: str, message: str, **details: str) -> None:
        super().__init__(message)
        self.header = {"error": {"code": code, "message": message, "details": details}}


class Request:
    def __init__(self, args: Header, data: bytes, respond: Respond) -> None:
        self.args = args
        self.data = data
        self.respond = respond

    def reply(self, result: Header | None = None, data: bytes = b"") -> None:
        self.respond(result or {}, data)

    def fail(self, error: Exception) -> None:
        self.respond(refusal_for(error).header, b"")


# The host cuts a long message, and the cause comes after the path.
_PATH_SHOWN = 1000
_OS_ERRORS = {
    errno.ENOENT: ("not_found", {"resource": "path"}),
    errno.EACCES: ("forbidden", {}),
    errno.EPERM: ("forbidden", {}),
    errno.EROFS: ("forbidden", {}),
    errno.EEXIST: ("conflict", {}),
    errno.ENOTEMPTY: ("conflict", {}),
    errno.EBUSY: ("conflict", {}),
    errno.ENOSPC: ("invalid_request", {"reason": "disk_full"}),
    errno.EAGAIN: ("rate_limited", {}),
    errno.ENOMEM: ("rate_limited", {}),
    errno.EMFILE: ("rate_limited", {}),
    errno.ENFILE: ("rate_limited", {}),
}


def refusal_for(error: Exception) -> RefusalError:
    if isinstance(error, RefusalError):
        return error
    if isinstance(error, OSError) and error.errno:
        code, details = _OS_ERRORS.get(error.errno, ("invalid_request", {}))
        where = f"{error.filename}: " if isinstance(error.filename, str) else ""
        if len(where) > _PATH_SHOWN:
            where = f"{where[: _PATH_SHOWN // 2]}...{where[-_PATH_SHOWN // 2 :]}"
        return RefusalError(code, f"{where}{error.strerror}", **details)
    if isinstance(error, RecursionError):  # In `glob` or `realpath`.
        return RefusalError("invalid_request", "the path has too many links or wildcards")
    traceback.print_exception(error, file=sys.stderr)
    return RefusalError("internal", f"the guest agent failed: {error!r}")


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
