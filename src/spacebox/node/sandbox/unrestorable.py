"""Finds the suspended sandboxes whose memory this host can't wake."""

from pathlib import Path

from pydantic import ValidationError

from spacebox.model.errors import FailedPreconditionError
from spacebox.node.sandbox.state_file import Record
from spacebox.node.storage.snapshot_format import SUSPENDED, Manifest


def find(sandboxes: Path, compatibility: dict[str, str]) -> dict[str, list[str]]:
    """Their ids, by what a wake would say. It reads manifests alone; a server may be running."""
    found: dict[str, list[str]] = {}
    for directory in filter(_is_suspended, sorted(sandboxes.glob("sbx_*"))):
        try:
            Manifest.read(directory / SUSPENDED).check_restorable(compatibility)
        except FailedPreconditionError as error:
            if _is_suspended(directory):  # Or it lost its manifest by waking just now.
                found.setdefault(error.message, []).append(directory.name)
    return found


def _is_suspended(directory: Path) -> bool:
    try:
        record = Record.read(directory)
    except ValidationError:  # No server adopts it, and each says so.
        return False
    return record is not None and record.state == "suspended"
