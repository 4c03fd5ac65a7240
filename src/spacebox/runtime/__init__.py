"""The drivers that run sandboxes, behind one protocol."""
