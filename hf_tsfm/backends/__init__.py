"""Device-specific optimizations, applied in place to models that are written in plain torch."""

from .apply import PRECISIONS, apply_inference_backend, apply_training_backend, isolate_weights, resolve_precision
from .matmul import has_cpu_bf16

__all__ = [
    "PRECISIONS",
    "apply_inference_backend",
    "apply_training_backend",
    "has_cpu_bf16",
    "isolate_weights",
    "resolve_precision",
]
