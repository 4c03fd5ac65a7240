"""Reads a Dockerfile or an ignore file as lines, and gathers its errors by line."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from spacebox.client.builds.dockerfile.limits import MAX_FILE_BYTES
from spacebox.model.errors import BuildError, InvalidRequestError, SpaceboxError
from spacebox.util.text import decode

_MAX_LISTED = 100


class SourceFile:
    def __init__(self, name: str, raw: bytes) -> None:
        self.name = name
        # Why each line was refused.
        self._refusals: list[tuple[int, SpaceboxError]] = []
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
    def checking(self, line: int) -> Iterator[None]:
        """Note an error in the body as this line's, and carry on after the body."""
        try:
            yield
        except (InvalidRequestError, BuildError) as error:
            self._refusals.append((line, error))
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            self._refusals.append((line, InvalidRequestError(f"{where}{error.strerror or error}")))

    def raise_refusals(self) -> None:
        """Raise one error for all of them: a BuildError, if only base images were at fault."""
        if not self._refusals:
            return
        found = sorted(self._refusals, key=lambda refusal: refusal[0])
        lines = list(dict.fromkeys(self.error(n, error.message).message for n, error in found))
        if len(lines) > _MAX_LISTED:
            lines[_MAX_LISTED:] = [f"and {len(lines) - _MAX_LISTED} more"]
        only_bases = all(isinstance(error, BuildError) for _, error in found)
        kind = BuildError if only_bases else InvalidRequestError
        raise kind("\n".join(lines), line=str(found[0][0]))
