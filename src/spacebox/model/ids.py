"""Identifiers: a prefix and a UUIDv7, so that they sort by age."""

import os
import re
import time
import uuid

from spacebox.model.errors import InvalidRequestError

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# A sandbox's id as a DNS label, and a secret suffix. A suffix that was cut short matches too.
LONG_ID = re.compile(rf"sbx-({_UUID.pattern})-[0-9a-z]{{1,16}}", re.IGNORECASE)


def new_id(prefix: str) -> str:
    return f"{prefix}_{new_uuid()}"


def new_uuid() -> str:
    millis, nanos = divmod(time.time_ns(), 1_000_000)
    # RFC 9562, method 3: the fraction of a millisecond keeps ids of one host in order.
    fraction = nanos * 4096 // 1_000_000
    random = int.from_bytes(os.urandom(8)) >> 2
    value = millis << 80 | 7 << 76 | fraction << 64 | 2 << 62 | random
    return str(uuid.UUID(int=value))


def least_id_at(prefix: str, seconds: float) -> str:
    """Return an id that sorts after all ids made before that millisecond, and before the rest."""
    millis = min(max(int(seconds * 1000), 0), 2**48 - 1)
    return f"{prefix}_{uuid.UUID(int=millis << 80)}"


def is_id(prefix: str, text: str) -> bool:
    head, _, tail = text.partition("_")
    return head == prefix and _UUID.fullmatch(tail) is not None


def is_sandbox_name(text: str) -> bool:
    """Whether it may be a name. Text that looks like a mistyped id is not, so it fails as an id."""
    if LONG_ID.fullmatch(text):
        return False
    return not (text.startswith("sbx_") or "/" in text or _UUID.fullmatch(text.rpartition("_")[2]))


def without_suffixes(text: str) -> str:
    """Replace each long sandbox id in the text by the plain id, without checking its suffix."""
    return LONG_ID.sub(r"sbx_\1", text)


def is_uuid(text: str) -> bool:
    return _UUID.fullmatch(text) is not None


def check_uuid(text: str, field: str) -> str:
    if not is_uuid(text):
        raise InvalidRequestError(f"{field} must be a UUID", field=field)
    return text


def check_id(prefix: str, text: str, field: str) -> str:
    if not is_id(prefix, text):
        raise InvalidRequestError(f"{field} must be {prefix}_ followed by a UUID", field=field)
    return text
