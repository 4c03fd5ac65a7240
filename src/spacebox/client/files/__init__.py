"""A sandbox's or a volume's files."""
