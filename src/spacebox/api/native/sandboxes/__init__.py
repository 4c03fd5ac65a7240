"""Routes for sandboxes, and their snapshots, files, ports and network."""
