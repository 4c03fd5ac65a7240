"""E2B's routes for templates and builds."""
