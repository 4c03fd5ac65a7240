"""The volumes on one host: their files, and how sandboxes take and release them."""
