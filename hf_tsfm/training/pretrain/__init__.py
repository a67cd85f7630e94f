"""Pretraining from a recipe."""
