"""Tunnels to the guest's ports, its hostname, and the certificates that it trusts."""
