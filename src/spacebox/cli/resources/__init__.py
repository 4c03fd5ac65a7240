"""Commands for templates, datasets, secrets and warm pools."""
