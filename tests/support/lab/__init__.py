"""The lab of `spacebox verify`, with what only the tests need: proxies, mirrors and fixtures."""
