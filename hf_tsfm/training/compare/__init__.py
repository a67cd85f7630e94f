"""Model selection: fit and backtest several candidates on one table."""
