"""A server's log: one line for each event, on stderr, with no secret in it."""

import json
import logging
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any

import structlog
from structlog.typing import EventDict

from spacebox.config.settings import Settings
from spacebox.util.redaction import loggable, without_console, without_tokens
from spacebox.util.terminal import printable

log = structlog.get_logger()

_MAX_FIELD = 2000
_MAX_TRACEBACK = 16000
_FIRST = ("time", "level", "event")


class _Stderr:
    def __init__(self) -> None:
        self.rotation: tuple[Path, int] | None = None
        self._turn = threading.RLock()

    def write(self, line: str) -> None:
        data = f"{line}\n".encode(errors="backslashreplace")
        with self._turn:
            with suppress(OSError):
                self._rotate_for(len(data))
            with suppress(OSError):  # A full disk must not fail the work that is being logged.
                while data:
                    data = data[os.write(2, data) :]

    debug = info = warning = error = critical = write

    def _rotate_for(self, size: int) -> None:
        if self.rotation is None or os.fstat(2).st_size + size <= self.rotation[1]:
            return
        path = self.rotation[0]
        with suppress(FileNotFoundError):
            path.replace(path.with_name(f"{path.name}.1"))
        with path.open("ab") as file:
            for fd in (1, 2):
                if os.path.sameopenfile(fd, 2):
                    os.dup2(file.fileno(), fd)


_stderr = _Stderr()


def configure(settings: Settings) -> None:
    as_text = settings.log_format == "text" or (settings.log_format == "auto" and os.isatty(2))
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso", key="time"),
            _tamed,
            _as_text if as_text else _as_json,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(settings.log_level),
        logger_factory=lambda *_: _stderr,
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(handlers=[_FromLibraries()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    # uvicorn reports each stream that we cut on purpose; the edge logs what really fails.
    logging.getLogger("uvicorn").setLevel(logging.CRITICAL)
    sys.excepthook = _log_crash


def rotate(path: Path, most_bytes: int) -> None:
    """Rotate the log from now on, if stderr leads to it. One older file is kept."""
    with suppress(FileNotFoundError):
        if os.path.samestat(os.fstat(2), path.stat()):
            _stderr.rotation = path, most_bytes


class _FromLibraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # asyncio's further lines show a task with its arguments and its error's text.
        event = record.getMessage().partition("\n")[0]
        error = record.exc_info[1] if record.exc_info else None
        tell = log.warning if record.levelno < logging.ERROR else log.error
        tell(event, library=record.name, exc_info=error)


def _log_crash(_: type[BaseException], error: BaseException, __: TracebackType | None) -> None:
    log.critical("the server has crashed", exc_info=error)


def _tamed(_: Any, __: str, event: EventDict) -> EventDict:
    cause = event.pop("exc_info", None)
    error = sys.exception() if cause is True else cause
    tamed = {name: _tame(event.pop(name)) for name in _FIRST}
    tamed |= {name: _tame(value) for name, value in event.items() if value is not None}
    if isinstance(error, BaseException):
        tamed["exception"] = without_tokens("\n".join(_story(error, set())))[-_MAX_TRACEBACK:]
    return tamed


def _tame(value: object) -> object:
    if isinstance(value, int | float):
        return value
    return without_tokens(without_console(str(value)))[:_MAX_FIELD]


def _story(error: BaseException, told: set[int]) -> Iterator[str]:
    """Format a traceback as Python does, but without messages that may quote a value."""
    if id(error) in told:
        return
    told.add(id(error))
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    context = None if error.__suppress_context__ else error.__context__
    for earlier in (error.__cause__ or context, *members):
        if earlier is not None:
            yield from _story(earlier, told)
    frames, kind = "".join(traceback.format_tb(error.__traceback__)), type(error).__name__
    text = loggable(error)
    yield f"Traceback (most recent call last):\n{frames}{kind}{'' if text == kind else f': {text}'}"


def _as_json(_: Any, __: str, event: EventDict) -> str:
    return json.dumps(event, separators=(",", ":"))


def _as_text(_: Any, __: str, event: EventDict) -> str:
    time, level, what = (event.pop(name) for name in _FIRST)
    story = event.pop("exception", "").splitlines()
    fields = "".join(f" {name}={json.dumps(value)}" for name, value in event.items())
    lines = [f"{time} {level:<7} {what}{fields}", *(f"    {line}" for line in story)]
    return "\n".join(map(printable, lines))
