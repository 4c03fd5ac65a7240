"""Many machines: real PostgreSQL and S3, started by the tests."""
