"""The training device: its name, its peak speed, and the work that a model does on it."""

from collections.abc import Callable, Mapping

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first key that occurs in the device name applies.
PEAK_TERAFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def get_device_name(device: torch.device | None = None) -> str:
    """Return the name of `device`, by default the available accelerator or else the CPU."""
    device = device or torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if device.type == "cpu":
        return f"{torch.get_num_threads()} CPU thread(s)"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def get_peak_flops(device: torch.device) -> float | None:
    """Return the peak FLOP/s of `device`, or None if it is not in `PEAK_TERAFLOPS`."""
    name = get_device_name(device)
    return next((peak * 1e12 for key, peak in PEAK_TERAFLOPS.items() if key in name), None)


def count_input_values(batch: object) -> int:
    """Count the elements of every `past_values` tensor in a nested batch."""
    if isinstance(batch, Mapping):
        return batch["past_values"].numel() if "past_values" in batch else count_input_values([*batch.values()])
    return sum(map(count_input_values, batch)) if isinstance(batch, list | tuple) else 0


@torch.no_grad()
def count_training_flops(model: nn.Module, run_forward: Callable[[], object]) -> int:
    """Count the matmul FLOPs of `run_forward`, plus twice that for a backward pass. `model` keeps its buffers."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    with torch.compiler.set_stance("force_eager"), FlopCounterMode(display=False) as counter:
        run_forward()
    for buffer, previous_value in buffers:
        buffer.copy_(previous_value)
    return 3 * counter.get_total_flops()
