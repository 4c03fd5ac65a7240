"""Immutable files in S3 or a folder, for the nodes of a cluster to share."""
