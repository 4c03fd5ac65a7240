"""The program that serves `run_code` inside a guest. The server itself never imports it."""
