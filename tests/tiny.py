"""Tiny models with random weights, and series to give them."""

from dataclasses import fields

import numpy as np
import torch

from hf_tsfm.models import ARCHITECTURES

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "dropout": 0.1}
SHAPES = {"context_length": 96, "prediction_length": 16, "patch_length": 8}
SHAPES |= {"input_patch_length": 16, "output_patch_length": 16, "max_direct_horizon": 48}
ADAPTED = r".*\.(q|v|qkv|up|trend)_proj"
LEVELS = [0.1, 0.3, 0.5, 0.7, 0.9]


def tiny_model(name, seed=0, **settings):
    """Every weight and running statistic is moved off its initial value, so that a reset one would show."""
    torch.manual_seed(seed)
    model_class = ARCHITECTURES[name]
    field_names = {field.name for field in fields(model_class.config_class)}
    sizes = {key: size for key, size in (SIZES | SHAPES).items() if key in field_names}
    model = model_class(model_class.config_class(**{**sizes, "quantile_levels": LEVELS, **settings}))
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor) * (0.1 if tensor.ndim == 1 else 0.01))
    return model.eval()


def wave(length, seed=0):
    """A noisy season around zero."""
    random = np.random.default_rng(seed)
    return np.sin(np.arange(length) * 2 * np.pi / 12 + random.uniform(0, 6)) + 0.3 * random.normal(size=length)


def assert_close(actual, expected, std=1.0, tolerance=1e-4):
    actual, expected = (each.cpu() if isinstance(each, torch.Tensor) else each for each in (actual, expected))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * std)


def build_request(groups):
    """Return the `ForecastRequest` arguments for groups that are lists of (values, role, is_categorical)."""
    values, roles, is_categorical = zip(*(row for rows in groups for row in rows), strict=True)
    return {
        "values": np.concatenate(values),
        "offsets": np.cumsum([0, *map(len, values)]),
        "group_offsets": np.cumsum([0, *map(len, groups)]),
        "roles": np.array(roles),
        "is_categorical": np.array(is_categorical),
        "groups": np.arange(len(groups)),
    }
