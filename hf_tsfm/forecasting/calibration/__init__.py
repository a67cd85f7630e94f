"""Conformal calibration of prediction intervals."""
