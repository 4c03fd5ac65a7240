"""Why the gateway did not carry something. The guest and the log both get the message."""

import sys
import traceback
from typing import ClassVar

from spacebox.model.network.traffic import Verdict


class RefusalError(Exception):
    verdict: ClassVar[Verdict]
    status: ClassVar[int]

    def __init__(self, reason: str, message: str, rule: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.rule = rule


class DeniedError(RefusalError):
    """The policy, the operator or a limit forbids it."""

    verdict = "denied"
    status = 403


class MalformedError(DeniedError):
    """Two programs might read the request differently."""

    status = 400

    def __init__(self, message: str) -> None:
        super().__init__("malformed", message)


class UpstreamError(RefusalError):
    """It was allowed, but the destination failed."""

    verdict = "failed"
    status = 502


def report(error: BaseException) -> None:
    """Prints where it happened, but not the error's text, which might hold a secret."""
    frames, kind = "".join(traceback.format_tb(error.__traceback__)), type(error).__name__
    print(f"Traceback (most recent call last):\n{frames}{kind}", file=sys.stderr, flush=True)
    for inner in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        report(inner)


def internal_error(error: Exception) -> DeniedError:
    report(error)
    return DeniedError("internal", f"the gateway failed ({type(error).__name__}), and so denies")
