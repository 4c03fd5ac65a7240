"""`spacebox verify`: real sandboxes, tried against a private instance in a lab with no way out."""
