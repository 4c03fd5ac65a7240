"""Carries HTTP and WebSocket requests to a server inside a guest."""
