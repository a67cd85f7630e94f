"""Simulated tables with a known joint distribution, and a model that knows their marginals."""

import numpy as np
import pandas as pd
from scipy.stats import norm

from hf_tsfm.models import ExternalModel


def build_table(values, start="2023-01-01"):
    """Return a long daily table from (series, steps) values. NaN at either end of a series is no row."""
    frame = pd.DataFrame(np.transpose(values), pd.date_range(start, periods=len(values[0]), name="date"))
    return frame.add_prefix("s").rename_axis(columns="id").stack().dropna().rename("y").reset_index()


def simulate_autoregression(coefficient, shape, seed=0):
    """Return stationary AR(1) series with mean 0 and standard deviation 1."""
    values = np.random.default_rng(seed).normal(size=shape)
    for step in range(1, shape[1]):
        values[:, step] = coefficient * values[:, step - 1] + np.sqrt(1 - coefficient**2) * values[:, step]
    return values


def build_normal_model(mean=0.0, std=1.0):
    """Return a model that forecasts the same normal distribution for every step."""

    def predict_quantiles(series, horizon, quantile_levels):
        return np.tile(norm.ppf(quantile_levels, mean, std), (len(series), horizon, 1))

    return ExternalModel(predict_quantiles, name="normal")


def build_sales(length=120, seed=0):
    """Return daily counts of 2 states × 2 stores × 2 items, with a shock that all of them share."""
    generator, keys = np.random.default_rng(seed), ["state", "store", "item", "date"]
    index = [["N", "S"], [1, 2], ["tea", "jam"], pd.date_range("2023-01-01", periods=length)]
    rates = np.array([0.3, 5, 9, 20, 0.2, 40, 3, 12])[:, None] * generator.gamma(20, 1 / 20, length)
    table = pd.MultiIndex.from_product(index, names=keys).to_frame(index=False)
    return table.assign(store=table["state"] + table["store"].astype(str), y=generator.poisson(rates).ravel())
