"""PatchTST's inference and training step, and a LoRA step, on the CPU beside transformers and neuralforecast."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PatchTSTConfig, PatchTSTForPrediction

import hf_tsfm
from hf_tsfm.backends import apply_training_backend

from .harness import Implementations, time_interleaved
from .timesfm_peers import OFFICIAL_ID, PORT_ID

CONTEXT_LENGTH, HORIZON = 336, 96
# The paper's two networks: hidden size, intermediate size, heads and dropout.
NETWORKS = [(16, 128, 4, 0.3), (128, 256, 16, 0.2)]


def make_training_step(model: nn.Module, compute_loss: Callable[[], Tensor]) -> Callable[[], None]:
    optimizer = torch.optim.AdamW([p for p in model.train().parameters() if p.requires_grad], 1e-4, fused=True)

    def run_step() -> None:
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()

    return run_step


def build_patchtst_models(
    hidden_size: int, intermediate_size: int, head_count: int, dropout: float
) -> tuple[hf_tsfm.TsfmPatchTSTForPrediction, PatchTSTForPrediction]:
    shared = {"context_length": CONTEXT_LENGTH, "prediction_length": HORIZON, "patch_length": 16, "patch_stride": 8}
    shared |= {"num_hidden_layers": 3, "num_attention_heads": head_count}
    config = hf_tsfm.TsfmPatchTSTConfig(
        **shared, hidden_size=hidden_size, intermediate_size=intermediate_size, dropout=dropout
    )
    dropouts = dict.fromkeys(("positional_dropout", "path_dropout", "ff_dropout"), dropout)
    peer_config = PatchTSTConfig(
        **shared, **dropouts, d_model=hidden_size, ffn_dim=intermediate_size, pooling_type=None, pre_norm=False
    )
    return hf_tsfm.TsfmPatchTSTForPrediction(config), PatchTSTForPrediction(peer_config)


def make_patchtst_forecasts(network: tuple[int, int, int, float], window_count: int) -> Implementations:
    """Our time includes validation and scaling in float64. The peer runs its bare forward pass at two batch sizes."""
    past = torch.randn(window_count, CONTEXT_LENGTH, 1).cumsum(1)
    ours, peer = build_patchtst_models(*network)
    quantized = build_patchtst_models(*network)[0].set_precision("int8")
    peer.eval()

    @torch.inference_mode()
    def run_peer(batch_size: int) -> list[Tensor]:
        return [peer(batch).prediction_outputs for batch in past.split(batch_size)]

    return {
        "ours": partial(ours.eval().forecast, past),
        "ours int8": partial(quantized.eval().forecast, past),
        **{f"transformers at batch size {size}": partial(run_peer, size) for size in (32, 128)},
    }


def make_patchtst_steps(network: tuple[int, int, int, float], window_count: int) -> Implementations:
    from neuralforecast.models import PatchTST

    values = torch.randn(window_count, CONTEXT_LENGTH + HORIZON, 1).cumsum(1)
    past, future = values.split([CONTEXT_LENGTH, HORIZON], dim=1)
    ours, peer = build_patchtst_models(*network)
    apply_training_backend(ours)
    sizes = dict(zip(("hidden_size", "linear_hidden_size", "n_heads", "dropout"), network, strict=True))
    nixtla = PatchTST(HORIZON, CONTEXT_LENGTH, **sizes)
    return {
        "ours": make_training_step(ours, lambda: ours(past, future).loss),
        "transformers": make_training_step(peer, lambda: peer(past, future_values=future).loss),
        "neuralforecast": make_training_step(
            nixtla, lambda: functional.mse_loss(nixtla({"insample_y": past}), future)
        ),
    }


def make_lora_steps(window_count: int) -> Implementations:
    """Rank 8 on the six linear layers of every block. Neither model averages with the negated series."""
    from peft import LoraConfig, get_peft_model
    from transformers import TimesFm2_5ModelForPrediction

    past, future = torch.randn(window_count, 512 + 128).cumsum(1).split([512, 128], dim=1)
    settings = {"r": 8, "target_modules": r".*layers\.\d+\..*(_proj|fc\d|ff\d)"}
    ours = get_peft_model(hf_tsfm.load(OFFICIAL_ID, device="cpu"), LoraConfig(**settings))
    port = get_peft_model(TimesFm2_5ModelForPrediction.from_pretrained(PORT_ID), LoraConfig(**settings))
    assert ours.get_nb_trainable_parameters()[0] == port.get_nb_trainable_parameters()[0]
    options = {"future_values": future, "forecast_context_len": 512, "force_flip_invariance": False}
    return {
        "ours": make_training_step(ours, lambda: ours(past[..., None], future[..., None]).loss),
        "transformers": make_training_step(port, lambda: port(past_values=list(past), **options).loss),
    }


def print_times(label: str, implementations: Implementations, rounds: int) -> None:
    seconds = time_interleaved(implementations, rounds)
    peer_seconds = min(time for name, time in seconds.items() if not name.startswith("ours"))
    fields = [
        f"{name} {time:.3f} s" + (f" (speedup {peer_seconds / time:.2f})" if name.startswith("ours") else "")
        for name, time in seconds.items()
    ]
    print(f"{label}:", ", ".join(fields), flush=True)


def run() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["inference", "patchtst", "lora"], help="by default, all three")
    parser.add_argument("--windows", type=int, help="by default 512 in inference, 128 in a step, and 16 for LoRA")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for network in NETWORKS:
        if arguments.part in (None, "inference"):
            forecasts = make_patchtst_forecasts(network, arguments.windows or 512)
            print_times(f"PatchTST inference, width {network[0]}", forecasts, arguments.rounds)
        if arguments.part in (None, "patchtst"):
            steps = make_patchtst_steps(network, arguments.windows or 128)
            print_times(f"PatchTST training step, width {network[0]}", steps, arguments.rounds)
    if arguments.part in (None, "lora"):
        print_times("LoRA step on TimesFM 2.5", make_lora_steps(arguments.windows or 16), arguments.rounds)
