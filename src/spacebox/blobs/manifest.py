"""What a bundle holds: a checksum on one line, then JSON. Whatever is read here is untrusted."""

import hashlib
import json
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, Field

from spacebox.blobs import layout
from spacebox.model.errors import FailedPreconditionError

FORMAT = 1
MAX_BYTES = 16 * 1024 * 1024


def file_name(name: str) -> str:
    if name in ("", ".", "..") or "/" in name or "\0" in name or len(name.encode()) > 255:
        raise ValueError(f"{name!r} is not the name of a file")
    return name


_Mode = Annotated[int, Field(ge=0, le=0o777)]


class Content(BaseModel, frozen=True):
    size: Annotated[int, Field(ge=0, lt=2**44)]
    # The SHA-256 of each piece, before compression.
    pieces: tuple[Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")], ...]

    @property
    def digest(self) -> str:
        """Compute its digest. This is never stored, so a manifest can't claim another file's."""
        return hashlib.sha256(" ".join((str(self.size), *self.pieces)).encode()).hexdigest()


class Entry(BaseModel, frozen=True):
    content: Content
    mode: _Mode
    shared: bool
    copy_id: Annotated[str, Field(pattern=f"^{layout.COPY}$")]

    def prefix(self, bundle: str) -> str:
        if self.shared:
            return f"{layout.shared(self.content.digest)}/{self.copy_id}"
        return layout.own_copy(bundle, self.copy_id)


class Manifest(BaseModel, frozen=True):
    format: int = FORMAT
    mode: _Mode
    files: dict[Annotated[str, AfterValidator(file_name)], Entry]

    def encode(self) -> bytes:
        text = self.model_dump_json().encode()
        if len(data := hashlib.sha256(text).hexdigest().encode() + b"\n" + text) > MAX_BYTES:
            raise FailedPreconditionError("the files are too large to store")
        return data

    @classmethod
    def decode(cls, data: bytes, bundle: str) -> Self:
        if not is_intact(data):
            raise damaged(bundle, "its manifest does not match its checksum")
        text = data.partition(b"\n")[2]
        try:
            if json.loads(text)["format"] > FORMAT:
                message = f"{bundle} was stored by a newer spacebox"
                raise FailedPreconditionError(message, reason="snapshot_incompatible")
            return cls.model_validate_json(text)
        except (ValueError, LookupError, TypeError, RecursionError):
            raise damaged(bundle, "its manifest is not valid") from None


def is_intact(data: bytes) -> bool:
    digest, _, text = data.partition(b"\n")
    return digest == hashlib.sha256(text).hexdigest().encode()


def damaged(bundle: str, how: str) -> FailedPreconditionError:
    return FailedPreconditionError(f"{bundle} is damaged: {how}", reason="snapshot_damaged")
