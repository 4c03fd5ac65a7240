"""Seals the `env` in records of format 1, which hold it as plain text."""

from contextlib import suppress
from pathlib import Path

import structlog
from pydantic import ValidationError

from spacebox.config.paths import Paths
from spacebox.guest.net import trust_paths
from spacebox.model.errors import FailedPreconditionError
from spacebox.node.sandbox.state_file import Record
from spacebox.node.storage.snapshot_format import SUSPENDED, Manifest
from spacebox.util.vault import EnvVault

log = structlog.get_logger()


def seal_home(paths: Paths, vault: EnvVault) -> None:
    """Seal every record's `env`, before any sandbox is adopted. Damaged ones are skipped."""
    for directory in paths.sandboxes.glob("sbx_*"):
        try:
            if (record := Record.read(directory)) and record.format == 1:
                _sealed(record, vault).write(directory)
        except (ValidationError, OSError) as error:
            log.warning("could not seal an env", path=str(directory), why=type(error).__name__)
    for folder in (*paths.sandboxes.glob(f"sbx_*/{SUSPENDED}"), *paths.snapshots.glob("snap_*")):
        seal_manifest(folder, vault)


def seal_manifest(folder: Path, vault: EnvVault) -> None:
    try:
        with suppress(FailedPreconditionError):
            if (manifest := Manifest.read(folder)).record.format == 1:
                manifest.model_copy(update={"record": _sealed(manifest.record, vault)}).write(
                    folder
                )
    except OSError as error:
        log.warning("could not seal an env", path=str(folder), why=error.strerror)


def _sealed(record: Record, vault: EnvVault) -> Record:
    """Format 1 does not say which variables are the template's, so those are sealed too."""
    ours = dict(record.env.items() & trust_paths.ENVIRONMENT.items())
    others = {name: value for name, value in record.env.items() if name not in ours}
    return record.model_copy(update={"env": ours}).with_env(vault.seal(others), vault)
