"""Access to a guest's ports, files and interpreter, and the tokens that allow it."""
