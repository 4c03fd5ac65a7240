"""A sandbox's configuration, states and lifetime, and its commands and files."""
