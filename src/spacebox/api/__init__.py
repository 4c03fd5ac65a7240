"""HTTP edges, each a thin translation onto control."""
