"""The egress gateway: a separate process that carries all network traffic of every guest."""
