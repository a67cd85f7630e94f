"""The models that the contract is tested on. The point head is shared code, so only some have one."""

import copy
import os
from functools import cache

import numpy as np
import pytest
import torch

import hf_tsfm
from hf_tsfm.models import ARCHITECTURES, VariateRole
from tests.tiny import tiny_model, wave

DEVICE = os.environ.get("HF_TSFM_TEST_DEVICE", "cpu")
# These have a token for each step, not for each patch, so they are made smaller.
SMALLER = {name: {"hidden_size": 32, "num_hidden_layers": 1} for name in ("autoformer", "fedformer", "tft")}
DEFAULT_VARIANTS = {name: (name, SMALLER.get(name, {})) for name in ARCHITECTURES}
QUANTILE_VARIANTS = DEFAULT_VARIANTS | {
    "timesfm-like-google": ("timesfm", {"quantile_horizon": 32, "missing": "interpolate"}),
    "timesfm-uneven-horizon": ("timesfm", {"prediction_length": 12, "flip_invariance": False}),
    "patchtst-masked": ("patchtst", {"mask_ratio": 0.4, "repeat_end": False}),
    "patchtst-multi-scale": ("patchtst", {"patch_lengths": [8, 16, 32], "repeat_end": False}),
    "nano": None,
}
UNIVARIATE_VARIANTS = QUANTILE_VARIANTS | {
    f"{name}-point": (name, {"quantile_levels": None}) for name in ("patchtst", "timesfm", "nhits")
}
# `compute_outputs` gives these a second channel, or covariates.
GROUP_VARIANTS = {
    "patchtst-joint": ("patchtst", {"num_input_channels": 2, "cross_channel": True}),
    "cats-joint": ("cats", {"num_input_channels": 2}),
    "autoformer-joint": ("autoformer", SMALLER["autoformer"] | {"num_input_channels": 2, "num_features": 1}),
    "tft-covariates": ("tft", SMALLER["tft"] | {"num_features": 1}),
}
VARIANTS = UNIVARIATE_VARIANTS | GROUP_VARIANTS
TARGET, PAST, KNOWN = VariateRole


@cache
def build_template(variant):
    if variant == "nano":
        return hf_tsfm.load("nano", device=DEVICE, precision="fp32")
    name, overrides = VARIANTS[variant]
    return tiny_model(name, **overrides).to(DEVICE)


def build_model(variant):
    return copy.deepcopy(build_template(variant))


def parametrize_model(variants):
    return pytest.mark.parametrize("model", variants, indirect=True)


def stack_outputs(result):
    outputs = [result.point[..., None], result.mean[..., None], result.quantiles]
    return np.concatenate([output for output in outputs if output is not None], axis=-1)


def compute_outputs(model, series, horizon=40, **options):
    """Return the point, mean and quantiles on one last axis, without the clamp."""
    if model.capabilities.covariates == "fitted":
        options["past_features"] = [np.cos(np.arange(-len(values), 0))[:, None] for values in series]
        options["future_features"] = [np.cos(np.arange(horizon))[:, None]] * len(series)
    if model.capabilities.variates != "fixed":
        return stack_outputs(model.forecast(series, horizon, non_negative="no", **options))
    pairs = [np.stack([values, -np.asarray(values)], axis=1) for values in series]
    return stack_outputs(model.forecast(pairs, horizon, non_negative="no", **options))[:, :, 0]


def build_batch(model, batch_size=4):
    """Return `past_values` and `future_values`."""
    length, channel_count = 60 + model.config.prediction_length, model.config.num_input_channels
    values = torch.tensor(np.stack([wave(length, seed) for seed in range(batch_size * channel_count)])).float()
    values = values.to(DEVICE)
    values = values.unflatten(0, (batch_size, channel_count)).mT
    return values[:, :60], values[:, 60:]
