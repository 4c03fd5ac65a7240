"""A small internet for the gateway's tests, in network namespaces that have no route out."""
