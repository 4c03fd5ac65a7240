"""Queries for a cluster's nodes, leases and placements."""
