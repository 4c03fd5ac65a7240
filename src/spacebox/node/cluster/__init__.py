"""This host as one node of a cluster."""
