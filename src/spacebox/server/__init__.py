"""Wires the packages into a running server: alone, or as a cluster's replica or node."""
