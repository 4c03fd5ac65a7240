"""A runtime with no VMs, and whole servers on it. docs/testing.md says what it models."""
