"""Connects this host's sandboxes to the gateway, and reads what it recorded."""
