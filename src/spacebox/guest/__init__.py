"""The agent, which runs as PID 1 in each sandbox. It uses only the standard library."""
