"""Set up a virtual environment, then forecast a generated file and draw it. Arguments go to `hf-tsfm forecast`."""

import csv
import math
import random
import sys
from datetime import date, timedelta
from pathlib import Path

import environment

WEEK = (0.85, 0.8, 0.9, 1.0, 1.25, 1.5, 0.7)
# Each shop's level and yearly growth.
SHOPS = {"harbour": (120, 0.15), "station": (340, -0.05), "old town": (45, 0.4)}


def write_sales(path: Path) -> None:
    """Two years of invented daily sales, with a weekly and a yearly season."""
    noise = random.Random(0)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["date", "shop", "sales"])
        for shop, (level, growth) in SHOPS.items():
            for step in range(730):
                day, years = date(2025, 1, 1) + timedelta(step), step / 365
                mean = level * (1 + growth * years) * (1 - 0.2 * math.cos(2 * math.pi * years)) * WEEK[day.weekday()]
                writer.writerow([day, shop, round(noise.gauss(mean, math.sqrt(mean)))])


if __name__ == "__main__":
    environment.install_project(".")
    directory = environment.ROOT / "quickstart"
    directory.mkdir(exist_ok=True)
    write_sales(directory / "sales.csv")
    outputs = ["--output", str(directory / "forecast.csv"), "--plot", str(directory / "forecast.png")]
    arguments = [str(directory / "sales.csv"), "--horizon", "28", "--model", "nano", *outputs, *sys.argv[1:]]
    environment.run_python("-m", "hf_tsfm", "forecast", *arguments)
