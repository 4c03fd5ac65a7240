"""Reads a Dockerfile or an ignore file as lines, and adds line numbers to errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from spacebox.client.builds.dockerfile.limits import MAX_FILE_BYTES
from spacebox.model.errors import InvalidRequestError
from spacebox.util.text import decode


class SourceFile:
    def __init__(self, name: str, raw: bytes) -> None:
        self.name = name
        if len(raw) > MAX_FILE_BYTES:
            raise InvalidRequestError(f"{name} is larger than {MAX_FILE_BYTES} bytes")
        try:
            text = decode(raw)
        except UnicodeDecodeError as error:
            number = error.object.count(b"\n", 0, error.start) + 1
            raise self.error(number, "save the file as UTF-8") from None
        # splitlines() would also split a command at a form feed or at U+2028.
        self.lines = [line.rstrip("\r") for line in text.split("\n" if "\n" in text else "\r")]
        for number, line in enumerate(self.lines, 1):
            if "\0" in line:
                raise self.error(number, "it holds a NUL; save the file as UTF-8")

    @classmethod
    def read(cls, path: Path) -> "SourceFile":
        try:
            with path.open("rb") as file:
                return cls(path.name, file.read(MAX_FILE_BYTES + 1))
        except OSError as error:
            raise InvalidRequestError(f"{path}: {error.strerror}") from None

    def error(self, line: int, reason: str) -> InvalidRequestError:
        return InvalidRequestError(f"{self.name} line {line}: {reason}", line=str(line))

    @contextmanager
    def errors_at(self, line: int) -> Iterator[None]:
        try:
            yield
        except InvalidRequestError as error:
            if "line" in error.details:
                raise
            raise self.error(line, error.message) from None
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            raise self.error(line, f"{where}{error.strerror or error}") from None
