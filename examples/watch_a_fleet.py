"""Forecast a directory of meter readings, and detect the anomalies in them.

Usage: python examples/watch_a_fleet.py [OUTPUT_DIRECTORY]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import hf_tsfm

output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else "fleet")
readings = output_directory / "readings"

# Synthetic readings of 200 meters, a file for each week. One meter has a fault.
if not readings.exists():
    readings.mkdir(parents=True)
    random = np.random.default_rng(0)
    hours = pd.date_range("2026-01-05", periods=21 * 24, freq="h")
    meters = [f"meter-{index:03d}" for index in range(200)]
    rows = pd.MultiIndex.from_product([meters, hours], names=["meter", "time"]).to_frame(index=False)
    day = 2 + np.sin(2 * np.pi * rows["time"].dt.hour / 24)
    rows["kwh"] = random.uniform(1, 9, len(meters)).repeat(len(hours)) * day * random.normal(1, 0.05, len(rows))
    rows.loc[(rows["meter"] == "meter-007") & (rows["time"] == hours[-30]), "kwh"] *= 3
    for week, part in rows.groupby(rows["time"].dt.isocalendar().week):
        part.to_parquet(readings / f"week-{week}.parquet", index=False)

# Each meter's rows are joined across the files. If this is stopped, running it again does only what is missing.
hf_tsfm.forecast_folder(readings, output_directory / "forecasts", horizon=24, model="nano")
tomorrow = pd.read_parquet(output_directory / "forecasts")
print(f"Forecast for {tomorrow['id'].nunique()} meters: {tomorrow['forecast'].sum():,.0f} kWh")

watched = pd.read_parquet(readings, filters=[("meter", "<", "meter-010")])
scores = hf_tsfm.detect_anomalies(
    watched, model="nano", false_alarm_rate=0.001, plot=output_directory / "anomalies.png"
)
print(scores[scores["is_anomaly"]].nlargest(3, "score"))
