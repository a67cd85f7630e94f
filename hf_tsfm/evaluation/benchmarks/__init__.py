"""Public benchmark datasets and their protocols."""
