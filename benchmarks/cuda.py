"""TimesFM 2.5 on a GPU beside the `timesfm` package and transformers' port, with random weights and no download.

Each time is from NumPy arrays to NumPy arrays. An implementation that fails is reported, and the others still run.
"""

import argparse
import traceback
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn

import hf_tsfm

from .harness import time_interleaved
from .timesfm_peers import DEVICE, make_official_peer, make_port_peer, make_series

CONTEXT_LENGTH, HORIZON = 512, 96


@torch.no_grad()
def randomize(model: nn.Module) -> Any:
    """Give every weight a typical magnitude. Norms that start at zero would make the matmuls unrealistically fast."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.normal_(0.5, 0.05)
        else:
            parameter.normal_(0, parameter.shape[1] ** -0.5)
    return model.eval()


@cache
def build_model(name: str, precision: str = "fp32") -> Any:
    with torch.device(DEVICE):
        if name == "ours":
            settings = {"context_length": 16_384, "quantile_horizon": 1024, "missing": "interpolate"}
            model = hf_tsfm.TsfmTimesFmForPrediction(hf_tsfm.TsfmTimesFmConfig.from_preset("base", **settings))
            return randomize(model).set_precision(precision)
        if name == "port":
            from transformers import TimesFm2_5Config, TimesFm2_5ModelForPrediction

            model = randomize(TimesFm2_5ModelForPrediction(TimesFm2_5Config()))
            return model.bfloat16() if precision == "bf16" else model
        from timesfm import TimesFM_2p5_200M_torch

        wrapper = TimesFM_2p5_200M_torch(torch_compile=False)
        randomize(wrapper.model)
    if name == "timesfm compiled":
        wrapper.model.forward = torch.compile(wrapper.model.forward)
    return wrapper


def build_forecast(name: str, precision: str, series: list[np.ndarray]) -> Callable[[], np.ndarray]:
    """The peers run bf16 under autocast, and the port also with bf16 weights."""
    if name == "ours":
        return lambda: build_model(name, precision).forecast(series, HORIZON).quantiles
    if name == "port bf16 weights":
        return partial(make_port_peer(CONTEXT_LENGTH, HORIZON, build_model("port", "bf16")), series)
    if name == "port":
        peer = make_port_peer(CONTEXT_LENGTH, HORIZON, build_model(name))
    else:
        peer = make_official_peer(CONTEXT_LENGTH, HORIZON, len(series), build_model(name))
    return torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bf16")(lambda: peer(series))


def run_case(series_count: int, precision: str, names: list[str], rounds: int) -> None:
    series, implementations = make_series([CONTEXT_LENGTH] * series_count), {}
    label = f"{series_count} x {CONTEXT_LENGTH}, {precision}"
    for name in [*names, *["port bf16 weights"] * (precision == "bf16")]:
        try:
            forecast = build_forecast(name, precision, series)
            if not np.isfinite(forecast()).all():
                raise ValueError("The forecast is not finite.")
            implementations[name] = forecast
        except Exception:
            print(f"{label}: {name} FAILED\n{traceback.format_exc(limit=-3)[-700:]}", flush=True)
    seconds = time_interleaved(implementations, rounds)
    fields = [f"{name} {1000 * time:.1f} ms" for name, time in seconds.items()]
    if "ours" in seconds and len(seconds) > 1:
        fields.append(f"speedup {min(time for name, time in seconds.items() if name != 'ours') / seconds['ours']:.2f}")
    if "ours" in seconds:
        expected = build_model("ours", "fp32").forecast(series[:3], HORIZON).quantiles
        error = np.abs(implementations["ours"]()[:3] - expected) / np.std(series[:3], axis=1)[:, None, None]
        fields.append(f"error from a small fp32 batch: mean {error.mean():.1e}, max {error.max():.1e} std")
    print(f"{label}:", ", ".join(fields), flush=True)


def print_profile(series_count: int, precision: str) -> None:
    forecast = build_forecast("ours", precision, make_series([CONTEXT_LENGTH] * series_count))
    with torch.profiler.profile() as profile:
        forecast()
    kernels = [event for event in profile.key_averages() if event.device_type == torch.autograd.DeviceType.CUDA]
    total = sum(event.device_time_total for event in kernels) / 1000
    print(f"  {sum(event.count for event in kernels)} kernels, {total:.1f} ms on the device")
    for event in sorted(kernels, key=lambda event: -event.device_time_total)[:6]:
        name = event.key.replace("at::native::", "").replace("(anonymous namespace)::", "").removeprefix("void ")
        print(f"  {event.device_time_total / 1000:7.2f} ms {event.count:4} {name[:100]}")


def run() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series_counts", type=int, nargs="+", default=[1, 64, 2048])
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "bf16"], default=["fp32", "bf16"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compile", action="store_true", help="add the timesfm package with torch.compile (minutes)")
    parser.add_argument("--profile", action="store_true", help="print our longest kernels")
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "No GPU: running on the CPU", torch.__version__)
    names = ["ours", "timesfm", "port", *["timesfm compiled"] * arguments.compile]
    for series_count in arguments.series_counts:
        for precision in arguments.precisions:
            try:
                run_case(series_count, precision, names, arguments.rounds)
                if arguments.profile:
                    print_profile(series_count, precision)
            except Exception:
                print(f"{series_count} series, {precision} FAILED\n{traceback.format_exc(limit=-4)}", flush=True)
