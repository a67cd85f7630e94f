"""`hf-tsfm reproduce`: train and score the papers' grids of models, datasets and horizons."""
