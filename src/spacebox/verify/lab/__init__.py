"""A small simulated internet, in network namespaces that have no route out."""
