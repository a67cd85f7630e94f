"""`fit`: train a new model on a table, or fine-tune a checkpoint on it."""
