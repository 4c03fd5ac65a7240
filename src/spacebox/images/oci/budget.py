"""The limits on an image's size. Each entry is charged from its header, before it is read."""

from spacebox.model.errors import InvalidRequestError

MAX_LAYERS = 1000

_MIB = 1024 * 1024
# Names, link targets and extended attributes are held in memory.
_METADATA_BYTES_PER_ENTRY = 256
_MIN_METADATA_BYTES = 16 * _MIB


def too_large(max_mib: int) -> InvalidRequestError:
    return InvalidRequestError(
        f"the image is larger than {max_mib} MiB (max_image_mib)", limit="max_image_mib"
    )


def check_layer_count(count: int) -> None:
    if count > MAX_LAYERS:
        raise InvalidRequestError(f"the image has {count} layers, and the limit is {MAX_LAYERS}")


class ImageBudget:
    def __init__(self, max_mib: int, max_entries: int) -> None:
        self._max_mib, self._max_entries = max_mib, max_entries
        self._bytes = max_mib * _MIB
        self._entries = max_entries
        self._metadata = max(max_entries * _METADATA_BYTES_PER_ENTRY, _MIN_METADATA_BYTES)

    def fresh_copy(self) -> "ImageBudget":
        return ImageBudget(self._max_mib, self._max_entries)

    def spend_bytes(self, count: int) -> None:
        self._bytes -= count
        if self._bytes < 0:
            raise too_large(self._max_mib)

    def spend_entry(self, metadata_bytes: int) -> None:
        self._entries -= 1
        self._metadata -= metadata_bytes
        if self._entries < 0 or self._metadata < 0:
            too_much_metadata = "names and attributes than there is room for in"
            excess = "than" if self._entries < 0 else too_much_metadata
            message = f"the image has more {excess} {self._max_entries} entries (max_image_entries)"
            raise InvalidRequestError(message, limit="max_image_entries")
