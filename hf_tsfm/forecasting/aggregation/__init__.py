"""Sample paths, running totals over the horizon, and reconciled totals over a hierarchy."""
