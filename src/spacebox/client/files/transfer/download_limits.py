"""Limits on a download's size, since a guest can send data without end."""

from dataclasses import asdict, dataclass

from spacebox.model.errors import ForbiddenError, InvalidRequestError

MAX_BYTES = 16 * 2**30
MAX_ENTRIES = 1_000_000


@dataclass(frozen=True)
class DownloadLimits:
    max_bytes: int = MAX_BYTES
    max_entries: int = MAX_ENTRIES

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value < 1:
                raise InvalidRequestError(f"{name} must be at least 1", field=name)

    def check_bytes(self, count: int) -> None:
        if count > self.max_bytes:
            raise _exceeded(f"{self.max_bytes:,} bytes", "max_bytes", "--max-size")

    def check_entries(self, count: int) -> None:
        if count > self.max_entries:
            raise _exceeded(f"{self.max_entries:,} entries", "max_entries", "--max-entries")


def _exceeded(limit: str, field: str, flag: str) -> ForbiddenError:
    message = f"the download has more than {limit}; to allow that, raise {field} ({flag})"
    return ForbiddenError(message, field=field, reason="download_limit")
