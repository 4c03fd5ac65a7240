"""Commands for keys, organizations, nodes, backups, orphans and the self-test."""
