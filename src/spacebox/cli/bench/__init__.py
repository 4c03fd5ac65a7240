"""`spacebox bench`: how quick an installation is, through its public API."""
