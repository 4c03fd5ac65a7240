"""Benchmarks. Each figure is a ratio or a difference between things measured in the same run."""
