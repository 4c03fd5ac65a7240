"""Keeps secrets out of logs and the audit trail."""

import re

from spacebox.model.errors import BuildError, SpaceboxError
from spacebox.model.ids import without_suffixes

CONSOLE_FOLLOWS = ". Its console ended with:\n"
_TOKEN = re.compile(r"(sbk|e2b|dpt|sat|trf)_[0-9a-f]{64}")
# These errors carry our own text or the system's. Any other may quote a secret value.
_SAFE_TO_LOG = (SpaceboxError, OSError, ImportError, AttributeError, NameError)


def without_tokens(text: str) -> str:
    """Mask keys and long ids, in case one was pasted where a name belongs."""
    return _TOKEN.sub(r"\1_[redacted]", without_suffixes(text))


def without_console(text: str) -> str:
    """Cut the guest's console output from a VM's error. Only the sandbox's owner may see it."""
    return text.partition(CONSOLE_FOLLOWS)[0]


def loggable(error: BaseException) -> str:
    """Describe an error for the log. A build error quotes private output, so give only its type."""
    if isinstance(error, _SAFE_TO_LOG) and not isinstance(error, BuildError):
        return without_console(str(error)) or type(error).__name__
    return type(error).__name__
