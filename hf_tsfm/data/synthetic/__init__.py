"""Synthetic series and groups of series, generated in torch on the training device."""
