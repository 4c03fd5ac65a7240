"""The server's limits on a recipe, checked here too so that an error can name its line."""

from collections.abc import Sized

from spacebox.model.errors import InvalidRequestError
from spacebox.util.shell_words import MAX_LENGTH

# The largest Dockerfile or ignore file.
MAX_FILE_BYTES = 1024 * 1024
MAX_STAGES = 100
MAX_STEPS = 1000
MAX_TEXT_BYTES = MAX_LENGTH
MAX_WORD_BYTES = 4096
MAX_REFERENCE_BYTES = 512
MAX_NAME_BYTES = 128
MAX_ARGUMENTS = 4096
MAX_VARIABLES = 256
MAX_STAGE_SOURCES = 256
MAX_MOUNTS = 64
MAX_LABEL_LENGTH = 200


def check_count(items: Sized, limit: int, what: str) -> None:
    if len(items) > limit:
        raise InvalidRequestError(f"there may be at most {limit} {what}")


def checked_text(text: str, what: str, limit: int = MAX_TEXT_BYTES) -> str:
    try:
        encoded = text.encode()
    except UnicodeEncodeError:
        raise InvalidRequestError(f"{what} is not valid Unicode") from None
    if b"\0" in encoded:
        raise InvalidRequestError(f"{what} must not hold a NUL")
    check_count(encoded, limit, f"bytes in {what}")
    return text


def checked_word(word: str, what: str, limit: int = MAX_WORD_BYTES) -> str:
    if not word:
        raise InvalidRequestError(f"{what} is empty")
    return checked_text(word, what, limit)
