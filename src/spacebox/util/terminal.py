"""Messages for a terminal. Text from a user or a guest must not control it."""

import sys


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(message: str) -> None:
    """To stderr, which leaves stdout to what a pipeline wants."""
    text = "\n".join(map(printable, message.split("\n")))
    print(f"spacebox: {text}", file=sys.stderr, flush=True)
