"""Says when a backup or a restored home lacks the key to its secrets and to sandboxes' `env`."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.model.errors import FailedPreconditionError
from spacebox.node.sandbox.state_file import Record
from spacebox.node.storage.snapshot_format import Manifest
from spacebox.store.inspection import DatabaseContents
from spacebox.util.vault import Vault

_NAMED = 3


def kept_apart(paths: Paths, settings: Settings) -> str | None:
    """A key that was put apart from the database stays apart from it."""
    if (file := _key_file(paths, settings)).resolve() != paths.secret_key.resolve():
        return f"the key in {file} (secret_key_file) is not in the backup; keep a copy of it too"
    return None


def missing(paths: Paths, settings: Settings, found: DatabaseContents) -> str | None:
    """The server may have settings that we don't, so the home's key is tried, not trusted."""
    if kept_apart(paths, settings) or not (what := _not_opened(paths.secret_key, paths, found)):
        return None
    return (
        f"the key to {what} is not in the home, so it is not in the backup. If the server has a "
        "secret_key_file, give `backup` that setting too"
    )


def lacking(paths: Paths, settings: Settings, found: DatabaseContents) -> str | None:
    file = _key_file(paths, settings)
    if settings.secret_key_file and not file.exists():
        return f"the server needs its key in {file} (secret_key_file); put it there"
    if what := _not_opened(file, paths, found):
        return (
            f"{file} is not the key to {what}; put the original's there, or set secret_key_file. "
            "Without it, each secret must be rotated, and a sandbox with `env` runs no command"
        )
    return None


def _key_file(paths: Paths, settings: Settings) -> Path:
    return Path(settings.secret_key_file or paths.secret_key).expanduser()


def _not_opened(file: Path, paths: Paths, found: DatabaseContents) -> str:
    """Names what the key in `file` does not open. Empty if it opens all."""
    try:
        vault = Vault(file.read_bytes().strip())
    except OSError:
        vault = Vault(b"")
    secrets = [each for each, sealed in found.secrets.items() if vault.open(sealed, each) is None]
    envs = []
    for owner, record in _records(paths, found):
        try:
            record.full_env(vault.env)
        except FailedPreconditionError:
            envs.append(owner)
    groups = {"the stored secrets": secrets, "the `env` of": envs}
    return " and ".join(f"{what} {_some(ids)}" for what, ids in groups.items() if ids)


def _records(paths: Paths, found: DatabaseContents) -> Iterator[tuple[str, Record]]:
    """Yield the readable records. The copy reports any that is not."""
    for each in found.sandboxes:
        with suppress(ValidationError):
            if record := Record.read(paths.sandboxes / each):
                yield each, record
    for each in found.snapshots:
        with suppress(FailedPreconditionError):
            yield each, Manifest.read(paths.snapshots / each).record


def _some(ids: list[str]) -> str:
    more = f" and {len(ids) - _NAMED} more" if len(ids) > _NAMED else ""
    return ", ".join(ids[:_NAMED]) + more
