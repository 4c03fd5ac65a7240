"""HTTP requests and event streams to a server."""
