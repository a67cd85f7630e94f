"""The speedup of the CPU backend over the plain torch modules, for each architecture at its default size."""

import argparse
import copy
from functools import partial

import torch
from torch import Tensor, nn

from hf_tsfm.backends.apply import PRECISIONS
from hf_tsfm.models import ARCHITECTURES

from .harness import time_interleaved
from .steps import make_training_step


def time_architecture(name: str, window_count: int, rounds: int) -> None:
    model_class = ARCHITECTURES[name]
    plain = model_class(model_class.config_class()).eval()
    lengths = [min(plain.config.context_length, 512), min(plain.config.prediction_length, 96)]
    past, future = torch.randn(window_count, sum(lengths), 1).cumsum(1).split(lengths, dim=1)
    models = {"plain": plain} | {key: copy.deepcopy(plain).set_precision(key) for key in PRECISIONS}

    def compute_loss(model: nn.Module) -> Tensor:
        return model(past, future).loss

    with torch.inference_mode():
        seconds = time_interleaved({key: partial(model, past) for key, model in models.items()}, rounds)
    steps = {key: make_training_step(models[key], partial(compute_loss, models[key])) for key in ("plain", "fp32")}
    plain_step, optimized_step = time_interleaved(steps, rounds).values()
    speedups = [*(seconds["plain"] / seconds[key] for key in PRECISIONS), plain_step / optimized_step]
    print(f"{name:12}{seconds['plain']:10.3f}", *(f"{speedup:7.2f}" for speedup in speedups), flush=True)


def run() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(ARCHITECTURES), default=list(ARCHITECTURES))
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    print(f"{'':12}{'plain (s)':>10}", *(f"{label:>7}" for label in (*PRECISIONS, "step")))
    for name in arguments.models:
        time_architecture(name, arguments.windows, arguments.rounds)
