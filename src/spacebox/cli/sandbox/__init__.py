"""Commands that create, use and delete sandboxes."""
