"""Organizations, API keys, quotas, rate limits and the audit trail."""
