"""Covariates: as model inputs, or through a regression."""
