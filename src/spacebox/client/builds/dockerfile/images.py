"""A local image as one file to upload."""

from pathlib import Path

from spacebox.client.builds.dockerfile import tars
from spacebox.model.errors import InvalidRequestError

_LAYOUT_FILES = ("oci-layout", "index.json")


def image_archive(path: Path, scratch: Path) -> tuple[str, Path]:
    """The SHA-256 and the file: an archive as it is, or a tar of an OCI layout directory."""
    try:
        if not path.is_dir():
            return tars.sha256_of(path), path
        if not all((path / name).is_file() for name in _LAYOUT_FILES):
            raise InvalidRequestError(
                f"{path} is no OCI layout: it needs oci-layout and index.json"
            )
        files = [*(path / name for name in _LAYOUT_FILES), *path.glob("blobs/*/*")]
        # Layouts may share their blobs through links.
        members = {file.relative_to(path).as_posix(): file.resolve() for file in files}
        return tars.pack(members, scratch)
    except OSError as error:
        raise InvalidRequestError(f"{error.filename or path}: {error.strerror}") from None
