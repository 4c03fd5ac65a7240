"""Network policies, and the secrets that they inject."""
