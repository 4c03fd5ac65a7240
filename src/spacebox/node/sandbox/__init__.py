"""One sandbox on this host: starting it, its states, and recovery after a restart."""
