"""The connections to SQLite and PostgreSQL."""
