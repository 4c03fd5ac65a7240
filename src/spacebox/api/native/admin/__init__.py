"""Routes for organizations, keys, the audit trail, nodes and pools."""
