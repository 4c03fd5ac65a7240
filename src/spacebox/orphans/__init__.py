"""What a home or a cluster's storage holds without a record: finding, recovering, removing it."""
