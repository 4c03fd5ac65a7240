"""The files in which the gateway records decisions and the use of credentials."""
