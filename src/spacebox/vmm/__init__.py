"""Virtual machine monitors behind one protocol."""
