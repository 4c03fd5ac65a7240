"""The routes of envd, the daemon that E2B runs in a guest."""
