"""Network policies, the rules that they compile to, and records of traffic."""
