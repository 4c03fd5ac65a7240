"""Organizations, API keys and tokens, quotas, rate limits and the audit trail."""
