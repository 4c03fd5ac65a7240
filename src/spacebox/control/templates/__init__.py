"""Templates, their builds, and datasets."""
