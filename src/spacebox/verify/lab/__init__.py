"""A small internet, in network namespaces that have no route out."""
