"""The API that is wire-compatible with SPACE."""
