"""Calls between the API and its nodes: our protocols, over gRPC and mutual TLS."""

from spacebox.rpc import options as options
