"""Forecast a table's series with any model: covariates, calibration, anomalies, totals, plots and output files."""
