"""`pretrain`, `fit` and `compare`, and the trainer and run directories that they share."""
