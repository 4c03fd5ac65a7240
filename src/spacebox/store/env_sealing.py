"""Seals the `env` that revision 0008 stored as plain text. A migration has no key to do it."""

import sqlalchemy as sa
import structlog

from spacebox.model.errors import OutageError
from spacebox.store.database import Database, Transaction
from spacebox.store.tables import idempotency_keys, sandboxes, sessions, upgrade_steps
from spacebox.util.vault import Vault

log = structlog.get_logger()


async def seal_plain_env(database: Database, vault: Vault) -> None:
    """Seal and then erase. A step is marked as done only afterwards, so a crash repeats it."""
    if await database.read(_is_pending, "erase_plain_env"):
        await database.write(_seal, vault)
        try:
            await database.erase_plain_env()
        except OutageError as error:  # It needs disk space, which only a running server can free.
            log.warning("plain env is left in the database until the next start", why=error.message)
        else:
            await database.write(_finish, "erase_plain_env")


def is_sealed(tx: Transaction) -> bool:
    """Whether `env` is sealed. Until then, a sandbox from revision 0008 has an empty one."""
    return not _is_pending(tx, "seal_env")


def _seal(tx: Transaction, vault: Vault) -> None:
    if is_sealed(tx):
        return
    for sandbox_id, config in tx.execute(sa.select(sandboxes.c.id, sandboxes.c.config)).all():
        if "plain_env" in config:
            config["sealed_env"] = vault.env.seal(config.pop("plain_env"))
            tx.execute(sandboxes.update().filter_by(id=sandbox_id).values(config=config))
    for row in tx.execute(sa.select(sessions).where(~sessions.c.started)).all():
        if env := row.target.get("env"):
            update = sessions.update().filter_by(id=row.id, sandbox_id=row.sandbox_id)
            tx.execute(
                update.values(target=row.target | {"env": {}}, sealed_env=vault.env.seal(env))
            )
    # A plain hash of a request would let whoever has the database test guesses at its `env`.
    keyed = [
        {"this": row.key, "fingerprint": vault.fingerprint(row.fingerprint)}
        for row in tx.execute(sa.select(idempotency_keys))
    ]
    if keyed:
        tx.execute(idempotency_keys.update().filter_by(key=sa.bindparam("this")), keyed)
    _finish(tx, "seal_env")


def _is_pending(tx: Transaction, step: str) -> bool:
    return tx.execute(sa.select(upgrade_steps).filter_by(name=step)).first() is not None


def _finish(tx: Transaction, step: str) -> None:
    tx.execute(upgrade_steps.delete().filter_by(name=step))
