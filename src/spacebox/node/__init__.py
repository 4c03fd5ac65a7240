"""The sandboxes of one host."""
