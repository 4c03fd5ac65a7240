"""Control for many nodes, on any number of replicas. `docs/cluster.md` explains the whole."""
