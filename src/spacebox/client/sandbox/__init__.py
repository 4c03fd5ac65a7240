"""A sandbox: its lifecycle, network and ports."""
