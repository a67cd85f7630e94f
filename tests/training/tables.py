"""Small tables and models to fit, and checks of a fitted model."""

import numpy as np
import pandas as pd

from tests.tiny import tiny_model, wave

QUICK = {"max_steps": 2, "batch_size": 8}


def shops(*lengths, seed=0, level=10.0, names="abcdefgh"):
    """Daily series with a season of 12, which seasonal naive's week does not catch. All end on one day."""
    frames = [
        pd.DataFrame(
            {
                "shop": name,
                "date": pd.date_range(end="2024-12-31", periods=length),
                "sales": level * (1 + wave(length, seed + index) / 5),
            }
        )
        for index, (name, length) in enumerate(zip(names, lengths, strict=False))
    ]
    return pd.concat(frames, ignore_index=True)


def create_untrained_model(architecture):
    """Return a model that a few steps improve. Flip invariance would average out its errors."""
    return tiny_model(architecture, **{"flip_invariance": False} if architecture == "timesfm" else {})


def record(model):
    return model.config.provenance["fits"][-1]


def have_equal_weights(first, second, name_part=""):
    weights = second.state_dict()
    return all(np.array_equal(value, weights[name]) for name, value in first.state_dict().items() if name_part in name)
