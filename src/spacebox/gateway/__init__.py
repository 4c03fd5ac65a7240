"""The egress gateway: a process of its own, through which all of every guest's traffic passes."""
