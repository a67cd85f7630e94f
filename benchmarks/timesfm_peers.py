"""Google's TimesFM 2.5 as its two public implementations run it, at the official settings."""

import copy
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

OFFICIAL_ID = "google/timesfm-2.5-200m-pytorch"
PORT_ID = "google/timesfm-2.5-200m-transformers"
PORT_MAX_HORIZON = 128
# The `timesfm` package selects its device this way, so the others do too.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Peer = Callable[[Sequence[np.ndarray]], np.ndarray]


def make_series(lengths: Sequence[int]) -> list[np.ndarray]:
    generator = np.random.default_rng(1)
    return [10 * np.sin(np.arange(n) * 2 * np.pi / 24) + generator.normal(size=n).cumsum() for n in lengths]


def make_official_peer(context: int, horizon: int, batch_size: int, model: Any = None) -> Peer:
    """Return the `timesfm` package's forecast function, whose result is (series, horizon, mean and deciles)."""
    from timesfm import ForecastConfig

    model = copy.copy(model or _load_official_model())
    model.compile(
        ForecastConfig(
            max_context=context,
            max_horizon=horizon,
            per_core_batch_size=batch_size,
            normalize_inputs=True,
            use_continuous_quantile_head=True,
            force_flip_invariance=True,
            infer_is_positive=True,
            fix_quantile_crossing=True,
        )
    )
    # `forecast` appends padding series to its argument.
    return lambda series: model.forecast(horizon, list(series))[1]


def make_port_peer(context: int, horizon: int, model: Any = None) -> Peer:
    """Return the forecast function of transformers' port, with the same result."""
    model = model or _load_port_model()

    @torch.inference_mode()
    def forecast(series: Sequence[np.ndarray]) -> np.ndarray:
        values = torch.from_numpy(np.concatenate(series)).to(DEVICE, model.dtype)
        output = model(past_values=values.split([len(row) for row in series]), forecast_context_len=context)
        return output.full_predictions[:, :horizon].float().cpu().numpy()

    return forecast


@cache
def _load_official_model() -> Any:
    from timesfm import TimesFM_2p5_200M_torch

    return TimesFM_2p5_200M_torch.from_pretrained(OFFICIAL_ID, torch_compile=False)


@cache
def _load_port_model() -> Any:
    from transformers import TimesFm2_5ModelForPrediction

    return TimesFm2_5ModelForPrediction.from_pretrained(PORT_ID).to(DEVICE)
