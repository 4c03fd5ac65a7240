"""E2B's volumes, on ours."""
