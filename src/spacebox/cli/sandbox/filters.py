"""Options that pick sandboxes by their metadata and state."""

from typing import Annotated

import typer

from spacebox.model.errors import InvalidRequestError

WithMetadata = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="Only those with all of these.")
]
InState = Annotated[list[str] | None, typer.Option(help="Only those in any of these states.")]


def metadata_from(flags: list[str] | None) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for flag in flags or []:
        key, equals, value = flag.partition("=")
        if not (key and equals) or key in pairs:
            raise InvalidRequestError(f"--metadata {flag}: write KEY=VALUE, once for each key")
        pairs[key] = value
    return pairs
