"""Jails: namespaces, cgroups and the system call filter."""
