"""The errors that stop a guest's traffic. The guest and the journal both get their messages."""

import sys
import traceback
from typing import ClassVar

from spacebox.model.network.traffic import Verdict


class EgressError(Exception):
    verdict: ClassVar[Verdict]
    status: ClassVar[int]

    def __init__(self, reason: str, message: str, rule: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.rule = rule


class DeniedError(EgressError):
    """The policy, the operator or a limit forbids the traffic."""

    verdict = "denied"
    status = 403


class MalformedError(DeniedError):
    """The request is invalid, or two programs might parse it differently."""

    status = 400

    def __init__(self, message: str) -> None:
        super().__init__("malformed", message)


class UpstreamError(EgressError):
    """The traffic was allowed, but the destination failed."""

    verdict = "failed"
    status = 502


def report(error: BaseException) -> None:
    """Print the traceback without the error's message, which might hold a secret."""
    frames, kind = "".join(traceback.format_tb(error.__traceback__)), type(error).__name__
    print(f"Traceback (most recent call last):\n{frames}{kind}", file=sys.stderr, flush=True)
    for inner in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        report(inner)


def internal_error(error: Exception) -> DeniedError:
    report(error)
    return DeniedError("internal", f"the gateway failed ({type(error).__name__}), and so denies")
