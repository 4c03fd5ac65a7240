"""The MCP server, which offers one sandbox to a model as tools. It is built on the SDK."""
