"""One host's home as a single file, taken while its server runs, and a new home made from that."""
