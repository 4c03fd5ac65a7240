"""E2B's API, as a translation onto the same control services as the native one."""
