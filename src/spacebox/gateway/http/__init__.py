"""Proxies HTTP/1.1 and HTTP/2, and injects credentials."""
