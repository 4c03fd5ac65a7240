"""Says when a backup or a restored home lacks the key to its secrets."""

from pathlib import Path

from spacebox.model.paths import Paths
from spacebox.model.settings import Settings
from spacebox.model.vault import Vault
from spacebox.store.survey import Survey


def left_out(paths: Paths, settings: Settings, found: Survey) -> str | None:
    """A key that was put apart from the database stays apart from it.

    The server may have settings that we don't, so the home's key is tried rather than trusted.
    """
    if (file := _key_file(paths, settings)).resolve() != paths.secret_key.resolve():
        return f"the key in {file} (secret_key_file) is not in the backup; keep a copy of it too"
    if not _opens(file, found):
        return (
            "the key to the stored secrets is not in the home, so it is not in the backup; "
            "keep a copy of the server's secret_key_file too"
        )
    return None


def lacking(paths: Paths, settings: Settings, found: Survey) -> str | None:
    file = _key_file(paths, settings)
    if settings.secret_key_file and not file.exists():
        return f"the server needs its key in {file} (secret_key_file); put it there"
    if not _opens(file, found):
        return (
            f"{file} is not the key to the stored secrets; put the original's there, or set "
            "secret_key_file, or rotate each secret"
        )
    return None


def _key_file(paths: Paths, settings: Settings) -> Path:
    return Path(settings.secret_key_file or paths.secret_key).expanduser()


def _opens(file: Path, found: Survey) -> bool:
    if found.secret is None:
        return True
    credential_id, sealed = found.secret
    try:
        return Vault(file.read_bytes().strip()).open(sealed, credential_id) is not None
    except OSError:
        return False
