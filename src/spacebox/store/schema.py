"""Brings a database's tables up to date."""

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from spacebox.model.errors import HostError
from spacebox.store.database import Transaction

_FIRST_RELEASE = "0008"


def revision_of(tx: Transaction) -> str | None:
    return MigrationContext.configure(tx).get_current_revision()


def is_outdated(revision: str | None, name: str) -> bool:
    """Whether it needs migrating. Raises HostError, naming the database, if that can't be done."""
    if revision and revision < _FIRST_RELEASE:
        raise HostError(
            f"{name} is from before the first release (schema {revision}); "
            "open it once with that release (commit cbfa941), and then upgrade"
        )
    scripts = ScriptDirectory.from_config(_alembic())
    if revision and revision not in {each.revision for each in scripts.walk_revisions()}:
        raise HostError(f"{name} was written by a newer spacebox (schema {revision}); upgrade")
    return revision != scripts.get_current_head()


def migrate(tx: Transaction, revision: str = "head") -> None:
    command.upgrade(_alembic(tx), revision)


def _alembic(tx: Transaction | None = None) -> Config:
    config = Config(attributes={"connection": tx})
    config.set_main_option("script_location", "spacebox.store:migrations")
    return config
