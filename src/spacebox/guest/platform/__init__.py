"""What differs between runtimes."""
