"""Queries, by table. Each runs in its caller's transaction."""
