"""From till transactions with promotions to order quantities at a service level, with a backtest of that level.

Usage: python examples/plan_stock.py [OUTPUT_DIRECTORY]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import hf_tsfm

SERVICE_LEVEL, DAYS_TO_COVER = 0.95, 14

directory = Path(sys.argv[1] if len(sys.argv) > 1 else "stock-plan")
directory.mkdir(exist_ok=True)

# Simulated data: a promotion calendar that extends into the future, and one till row for each unit sold.
generator, days = np.random.default_rng(0), pd.date_range("2025-01-01", periods=450 + DAYS_TO_COVER)
daily_rates = {"coffee": 20, "tea": 8, "cocoa": 2, "chai": 0.4}
index = pd.MultiIndex.from_product([["north", "south"], daily_rates, days], names=["store", "product", "date"])
calendar = index.to_frame(index=False).assign(promotion=generator.binomial(1, 0.1, len(index)))
past = calendar[calendar["date"] < days[-DAYS_TO_COVER]]
rates = past["product"].map(daily_rates) * (1 + 0.4 * (past["date"].dt.day_of_week > 4)) * (1 + past["promotion"])
till = past.loc[past.index.repeat(generator.poisson(rates)), ["store", "product", "date"]].assign(units=1)
till["date"] += pd.to_timedelta(generator.integers(8 * 60, 20 * 60, len(till)), unit="min")
till.to_csv(directory / "till.csv", index=False)
calendar.to_csv(directory / "promotions.csv", index=False)

# Sum the transactions by day, count a day with none as zero, and forecast the running total.
options = {
    "horizon": DAYS_TO_COVER,
    "model": "nano",
    "future": directory / "promotions.csv",
    "id_column": ["store", "product"],
    "freq": "D",
    "aggregate": "sum",
    "fill": "zero",
    "cumulative": True,
    "quantile_levels": [1 - SERVICE_LEVEL, 0.5, SERVICE_LEVEL],
}
order_column = f"q{SERVICE_LEVEL}"

# How often would this rule have covered the demand of the whole period?
run = hf_tsfm.backtest(directory / "till.csv", windows=20, report=directory / "report.html", **options)
periods = run.forecasts.groupby(["id", "cutoff"]).last()
print(run.verdict)
coverage = (periods["actual"] <= periods[order_column]).mean()
print(f"Stock covered demand in {coverage:.1%} of {len(periods)} past periods. The target is {SERVICE_LEVEL:.0%}.")
print(f"Units stocked per unit sold: {periods[order_column].sum() / periods['actual'].sum():.2f}")

forecast = hf_tsfm.forecast(directory / "till.csv", plot=directory / "plan.png", **options)
orders = forecast.groupby(["store", "product"]).last()[["forecast", order_column]]
orders = orders.set_axis(["expected_demand", "order_quantity"], axis=1).round().astype(int)
orders.to_csv(directory / "orders.csv")
print(orders)
