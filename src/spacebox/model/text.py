"""Files that people write."""

import codecs


def as_saved(raw: bytes) -> str:
    """The text, whichever byte order mark and line ends its editor chose."""
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "\n".join(raw.decode("utf-16" if utf16 else "utf-8-sig").splitlines())
