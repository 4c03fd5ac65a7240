"""A secret that is made for one check, and the search for it."""

import base64
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from spacebox.client.sync import Credential
from spacebox.host import files
from spacebox.model.network.rules import placeholder_for
from spacebox.verify.context import Server
from spacebox.verify.lab.world import ALLOWED

# What the guest holds in its place.
HELD = placeholder_for("TOKEN")
BEARER = {"authorization": f"Bearer {HELD}"}
_PIECE = 4 * 2**20
# Longer than anything that is searched for, so that none is lost between two pieces.
_OVERLAP = 256


def new_canary() -> str:
    return f"canary-{secrets.token_hex(16)}"


def basic(login: str) -> str:
    return f"Basic {base64.b64encode(login.encode()).decode()}"


def stored_rule(
    server: Server, value: str, bindings: str = "header", **fields: object
) -> tuple[Credential, dict[str, Any]]:
    """A stored secret, and a rule that sends it to ALLOWED as X-Api-Key or in place of TOKEN."""
    credential = Credential.create(value, url=server.url, token=server.token)
    name = {"header_name": "X-Api-Key"} if bindings == "header" else {"env_name": "TOKEN"}
    bound = {f"credential_{bindings}_bindings": [name | {"credential_reference_id": credential.id}]}
    return credential, {"rule_id": "key", "destination": {"exact_host": ALLOWED}, **bound, **fields}


def forms(secret: str) -> list[bytes]:
    """As it is, in hex, and in base64 at each of the three places where it might start."""
    plain = secret.encode()
    return [plain, plain.hex().encode(), *(base64.b64encode(plain[n:])[:-4] for n in range(3))]


def found_in(pieces: Iterable[bytes], *needles: bytes) -> set[bytes]:
    return {needle for piece in pieces for needle in needles if needle in piece}


def contents_of(path: Path) -> Iterator[bytes]:
    """Without its holes. A file that has gone meanwhile holds nothing."""
    with suppress(FileNotFoundError), path.open("rb", 0) as file:
        for start, end in files.extents(file.fileno()):
            yield from _pieces(file.fileno(), start, end)


def memory_of(pid: int) -> Iterator[bytes]:
    with open(f"/proc/{pid}/mem", "rb", 0) as memory:
        for span, access, *_ in map(str.split, Path(f"/proc/{pid}/maps").read_text().splitlines()):
            start, end = (int(each, 16) for each in span.split("-"))
            if access.startswith("rw"):
                with suppress(OSError):  # A device's mapping, or one that has gone.
                    yield from _pieces(memory.fileno(), start, end)


def _pieces(fd: int, start: int, end: int) -> Iterator[bytes]:
    for offset in range(start, end, _PIECE):
        piece = os.pread(fd, min(_PIECE + _OVERLAP, end - offset), offset)
        if piece != bytes(len(piece)):
            yield piece
