"""The console: static files, and an edge that turns a browser's session into its API key."""
