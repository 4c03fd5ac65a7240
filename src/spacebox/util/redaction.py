"""Keeps secrets out of what is written for operators: logs and the audit trail."""

import re

from spacebox.model.errors import BuildError, SpaceboxError
from spacebox.model.ids import without_suffixes

CONSOLE_FOLLOWS = ". Its console ended with:\n"
_TOKEN = re.compile(r"(sbk|e2b|dpt|sat|trf)_[0-9a-f]{64}")
# Their text is the system's or ours. Any other error may quote the value that it choked on.
_PLAIN = (SpaceboxError, OSError, ImportError, AttributeError, NameError)


def without_tokens(text: str) -> str:
    """The last defence, for a key or a long id that was pasted where a name belongs."""
    return _TOKEN.sub(r"\1_[redacted]", without_suffixes(text))


def without_console(text: str) -> str:
    """A VM's failure ends with what its guest last printed, which is for its owner alone."""
    return text.partition(CONSOLE_FOLLOWS)[0]


def loggable(error: BaseException) -> str:
    """A failed build quotes its commands and their output, which are for its owner alone."""
    if isinstance(error, _PLAIN) and not isinstance(error, BuildError):
        return without_console(str(error)) or type(error).__name__
    return type(error).__name__
