"""The server's settings and paths, and how they are loaded."""
