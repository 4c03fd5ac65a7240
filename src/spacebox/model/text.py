"""Files that people write."""

import codecs


def as_saved(raw: bytes) -> str:
    """The text, whichever byte order mark and line ends its editor chose."""
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "\n".join(raw.decode("utf-16" if utf16 else "utf-8-sig").splitlines())


def storable(text: str) -> str:
    """A guest may say anything, and PostgreSQL's text holds no NUL."""
    return text.replace("\0", "\ufffd")
