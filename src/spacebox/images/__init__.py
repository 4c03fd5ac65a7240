"""Builds what a guest boots: the kernel, the tools drive and templates."""
