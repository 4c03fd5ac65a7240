"""Mixed work by many clients, while the server, the gateway and VMMs are killed at random."""
