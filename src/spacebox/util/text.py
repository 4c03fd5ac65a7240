"""Decodes text files that people edit, and explains their syntax errors."""

import re
import unicodedata

import webencodings


def decode(raw: bytes) -> str:
    """Decode UTF-8, or the UTF-16 that a byte order mark announces."""
    text: str = webencodings.decode(raw, "utf-8", errors="strict")[0]
    return text


def decode_normalized(raw: bytes) -> str:
    """Decode the text, without a byte order mark and with Unix line endings."""
    return "\n".join(decode(raw).splitlines())


def syntax_problem(error: Exception, text: str) -> str:
    """Describe a decoding or parsing error. The line is not quoted: it may hold a secret."""
    if isinstance(error, UnicodeDecodeError):
        line = error.object.count(b"\n", 0, error.start) + 1
        return f"line {line} is not UTF-8; save the file as UTF-8"
    if place := re.search(r"line (\d+),? column (\d+)", str(error)):
        character = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not character.isascii():  # It may look like an ASCII character, so name it.
            return f"{error}; that is a {unicodedata.name(character, 'hidden character').lower()}"
    if str(error).startswith(("Invalid value", "Expected newline")):
        return f'{error}; text needs quotes, as in "2GiB"'
    return str(error)


def storable(text: str) -> str:
    """Replace NUL, which a guest may send and PostgreSQL can't store in text."""
    return text.replace("\0", "\ufffd")
