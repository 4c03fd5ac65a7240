"""The spacebox command."""
