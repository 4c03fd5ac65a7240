"""Routes for templates, builds and datasets."""
