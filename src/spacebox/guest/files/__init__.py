"""File operations, transfers and watches, and the file steps of template builds."""
