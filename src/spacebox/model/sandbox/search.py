"""Which sandboxes a listing is narrowed to."""

from dataclasses import dataclass

from spacebox.model.sandbox.lifecycle import State


@dataclass(frozen=True)
class Search:
    """A sandbox must meet every part. An empty part asks nothing."""

    # Any one of them.
    states: tuple[State, ...] = ()
    # A piece of its id, name or template, or of a value in its metadata.
    text: str = ""
    # Keys with their whole values. A number or a boolean is written as in JSON.
    metadata: tuple[tuple[str, str], ...] = ()
