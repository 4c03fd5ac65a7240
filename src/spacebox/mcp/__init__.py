"""`spacebox mcp`: one sandbox, as tools for a model. A client of the SDK, like any other."""
