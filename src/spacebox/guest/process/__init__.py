"""Commands: starting them, limiting them and keeping their output."""
