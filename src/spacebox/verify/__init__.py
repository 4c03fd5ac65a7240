"""`spacebox verify`: tests real sandboxes on a private server, in an isolated lab network."""
