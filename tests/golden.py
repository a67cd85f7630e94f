"""Reference computations for the checkpoints in assets/format_1, and the script that recorded their results.

The assets were written by release 0.1.0, with `python tests/golden.py OUTPUT_DIRECTORY`. Do not regenerate them with
a later release: they are the evidence that it opens the same files and computes the same values.
"""

import json
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import torch

HORIZON = 12
SIZES = {
    "context_length": 16,
    "prediction_length": 8,
    "patch_length": 4,
    "patch_stride": 4,
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_modes": 3,
    "moving_average": 5,
    "moving_averages": [5],
    "dropout": 0.0,
    "quantile_levels": [0.1, 0.5, 0.9],
}
TFT_COVARIATES = {"num_features": 2, "num_past_features": 1, "num_static_features": 2}
VARIANTS = {
    "patchtst": {},
    "patchtst-joint": {"cross_channel": True, "num_input_channels": 2, "patch_lengths": [4, 8]},
    "patchtst-point": {"quantile_levels": None, "scaling": "revin"},
    "cats": {"query_mask_start": 0.0, "query_mask_end": 0.0},
    "timesfm": {"num_hidden_layers": 2},
    "timesfm-long": {"quantile_horizon": 16, "missing": "interpolate"},
    "dlinear": {},
    "nhits": {"pooling_sizes": [4, 1], "downsampling": [4, 1]},
    "autoformer": {"num_features": 2, "lag_factor": 1},
    "fedformer": {"num_features": 2},
    "tft": {**TFT_COVARIATES, "num_categories": [0, 0, 0, 0, 3]},
}


def make_inputs(config, lengths, horizon):
    """Return seeded series (time, channels) and the covariate arguments that the config takes."""
    generator = np.random.default_rng(0)
    channel_count = config.num_input_channels
    series = [
        5 + 2 * np.sin(np.arange(length) / 2)[:, None] + generator.normal(size=(length, channel_count))
        for length in lengths
    ]
    known_count, past_count, static_count = (getattr(config, name, 0) for name in TFT_COVARIATES)
    covariates = {}
    if known_count:
        covariates["past_features"] = [generator.normal(size=(length, known_count + past_count)) for length in lengths]
        covariates["future_features"] = generator.normal(size=(len(lengths), horizon, known_count))
    if static_count:
        covariates["static_features"] = generator.integers(3, size=(len(lengths), static_count)).astype(float)
    return series, covariates


def compute_forecasts(model):
    """Return the point, mean and quantiles of a long, a short and a gapped series, as one flat array."""
    series, covariates = make_inputs(model.config, [70, 5, 14], 16)
    series[2][[4, 5, 13]] = np.nan
    result = model.forecast(series, HORIZON, non_negative="no", **covariates)
    return np.concatenate([part.ravel() for part in (result.point, result.mean, result.quantiles) if part is not None])


def compute_loss_curve(model, step_count=6):
    """Return the losses of SGD steps on one seeded batch."""
    series, covariates = make_inputs(model.config, [24] * 4, 8)
    values = torch.tensor(np.stack(series), dtype=torch.float32)
    covariates = {name: torch.tensor(np.array(part)) for name, part in covariates.items()}
    if covariates:
        covariates["past_features"] = covariates["past_features"][:, :16]
    optimizer, losses = torch.optim.SGD(model.train().parameters(), lr=0.01), []
    for _ in range(step_count):
        optimizer.zero_grad()
        loss = model(values[:, :16], values[:, 16:], **covariates).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses)


def record_assets(output_directory):
    from peft import LoraConfig, get_peft_model

    import hf_tsfm
    from hf_tsfm.models import ARCHITECTURES

    results = {}
    torch.manual_seed(0)
    for name, overrides in VARIANTS.items():
        model_class = ARCHITECTURES[name.partition("-")[0]]
        field_names = {field.name for field in fields(model_class.config_class)}
        sizes = {key: size for key, size in SIZES.items() if key in field_names}
        model = model_class(model_class.config_class(**sizes | overrides)).eval()
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.add_(0.1 * torch.randn_like(tensor))
        model.save_pretrained(output_directory / name)
        results[name] = {"forecasts": compute_forecasts(model), "losses": compute_loss_curve(model)}
    results["nano"] = {"forecasts": compute_forecasts(hf_tsfm.load("nano"))}
    # `fit` names a base model by its absolute path, or as "nano".
    for name, base, base_name in (
        ("adapter", output_directory / "timesfm", "/runs/sales/adapter/base"),
        ("adapter-of-nano", "nano", "nano"),
    ):
        lora_config = LoraConfig(r=1, lora_alpha=1, target_modules=["v_proj"], init_lora_weights=False)
        model = get_peft_model(hf_tsfm.load(base), lora_config).eval()
        model.peft_config["default"].base_model_name_or_path = base_name
        model.save_pretrained(output_directory / name, save_embedding_layers=False)
        results[name] = {"forecasts": compute_forecasts(model)}
    for path in [*output_directory.glob("*/*.py"), *output_directory.glob("*/README.md")]:
        path.unlink()
    lines = [
        f"{json.dumps(name)}: {json.dumps({key: array.round(6).tolist() for key, array in arrays.items()})}"
        for name, arrays in results.items()
    ]
    (output_directory / "results.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record_assets(Path(sys.argv[1]))
