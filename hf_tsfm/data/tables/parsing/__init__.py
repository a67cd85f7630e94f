"""Parse cells as numbers and timestamps."""
