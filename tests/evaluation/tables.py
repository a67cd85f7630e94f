"""Tables to backtest."""

import numpy as np
import pandas as pd

from tests.tiny import wave


def shops(lengths=(200, 170), seed=0):
    """Daily series that start together, with a price that moves them."""
    random, frames = np.random.default_rng(seed), []
    for number, length in enumerate(lengths):
        price = random.normal(size=length)
        sales = 50 + 5 * wave(length, seed * 100 + number) - 3 * price
        days = pd.date_range("2024-01-01", periods=length)
        frames.append(pd.DataFrame({"shop": f"s{number}", "date": days, "y": sales, "price": price}))
    return pd.concat(frames, ignore_index=True)
