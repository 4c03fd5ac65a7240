"""E2B's routes for sandboxes and snapshots."""
