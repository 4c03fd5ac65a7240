"""`spacebox bench`, which measures a server through its public API."""
