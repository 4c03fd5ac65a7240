"""A model of a guest. It imports little, since each one is a process of its own."""
