"""Prints messages, escaping control characters that a user or a guest may have supplied."""

import sys


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(message: str) -> None:
    """Print to stderr, so that stdout stays clean for pipelines."""
    text = "\n".join(map(printable, message.split("\n")))
    print(f"spacebox: {text}", file=sys.stderr, flush=True)
