"""The agent that runs as PID 1 inside each VM. Standard library only."""
