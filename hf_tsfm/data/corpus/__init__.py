"""Pretraining corpora: Arrow or Parquet shards, local or on the Hub, sampled and mixed with synthetic series."""
