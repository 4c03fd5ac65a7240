"""Linux plumbing, each hazard solved once."""
