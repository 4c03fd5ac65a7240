"""The database: its tables, migrations, backends and queries."""
