"""Creates a unique secret for one check, and searches files and memory for it."""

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

# The guest sees this instead of the secret.
PLACEHOLDER = placeholder_for("TOKEN")
BEARER = {"authorization": f"Bearer {PLACEHOLDER}"}
_CHUNK_BYTES = 4 * 2**20
# Chunks overlap by more than any search term's length, so a match across a boundary is found.
_OVERLAP_BYTES = 256


def new_canary() -> str:
    return f"canary-{secrets.token_hex(16)}"


def basic(login: str) -> str:
    return f"Basic {base64.b64encode(login.encode()).decode()}"


def stored_rule(
    server: Server, value: str, bindings: str = "header", **fields: object
) -> tuple[Credential, dict[str, Any]]:
    """Store a secret. Return it with a rule that sends it to ALLOWED as X-Api-Key or as TOKEN."""
    credential = Credential.create(value, url=server.url, token=server.token)
    name = {"header_name": "X-Api-Key"} if bindings == "header" else {"env_name": "TOKEN"}
    bound = {f"credential_{bindings}_bindings": [name | {"credential_reference_id": credential.id}]}
    return credential, {"rule_id": "key", "destination": {"exact_host": ALLOWED}, **bound, **fields}


def forms(secret: str) -> list[bytes]:
    """Return the secret as plain bytes, as hex, and as base64 at each of the three alignments."""
    plain = secret.encode()
    return [plain, plain.hex().encode(), *(base64.b64encode(plain[n:])[:-4] for n in range(3))]


def found_in(chunks: Iterable[bytes], *needles: bytes) -> set[bytes]:
    return {needle for chunk in chunks for needle in needles if needle in chunk}


def contents_of(path: Path) -> Iterator[bytes]:
    """Read a file in chunks, skipping holes. A file that has been deleted yields nothing."""
    with suppress(FileNotFoundError), path.open("rb", 0) as file:
        for start, end in files.extents(file.fileno()):
            yield from _read_chunks(file.fileno(), start, end)


def memory_of(pid: int) -> Iterator[bytes]:
    with open(f"/proc/{pid}/mem", "rb", 0) as memory:
        for span, access, *_ in map(str.split, Path(f"/proc/{pid}/maps").read_text().splitlines()):
            start, end = (int(each, 16) for each in span.split("-"))
            if access.startswith("rw"):
                with suppress(OSError):  # Device mappings and removed mappings can't be read.
                    yield from _read_chunks(memory.fileno(), start, end)


def _read_chunks(fd: int, start: int, end: int) -> Iterator[bytes]:
    for offset in range(start, end, _CHUNK_BYTES):
        chunk = os.pread(fd, min(_CHUNK_BYTES + _OVERLAP_BYTES, end - offset), offset)
        if chunk != bytes(len(chunk)):
            yield chunk
