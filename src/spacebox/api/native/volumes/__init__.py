"""Routes for volumes and their files."""
