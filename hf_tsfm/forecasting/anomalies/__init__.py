"""Anomaly detection from forecast errors."""
