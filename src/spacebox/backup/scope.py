"""Which installs keep all their state in the home."""

from spacebox.config.paths import Paths
from spacebox.config.settings import Settings
from spacebox.model.errors import HostError


def require_one_host(paths: Paths, settings: Settings) -> None:
    if settings.role != "all" or paths.node_id.exists():
        raise HostError(
            "backup and restore are for one host, and this is part of a cluster. Use pg_dump or "
            "PostgreSQL's point-in-time recovery for the database, versioning or replication for "
            "storage_url, and keep copies of secret_key_file and cluster_key_file"
        )
    if settings.database_url:
        raise HostError(
            "backup and restore are for SQLite, and database_url is set. Run `spacebox down`, "
            "then use pg_dump for the database, and `tar --sparse` for the home"
        )
