"""What should exist, for whom, and the operations that get it there."""
