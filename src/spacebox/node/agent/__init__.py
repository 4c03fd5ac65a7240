"""The host's client for the agent in a guest."""
