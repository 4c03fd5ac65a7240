"""What the agent does only for the builds of templates."""
