"""Templates: recipes, builds and image references."""
