"""Load checkpoints of every supported format."""

from ..utils.retry import limit_hub_timeout
from .digests import compute_sampled_digest, compute_weights_digest
from .files import NANO, NANO_DIRECTORY, resolve_model_path
from .loading import DEFAULT_MODEL, ModelSource, PipelineModel, load, resolve_model

__all__ = [
    "DEFAULT_MODEL",
    "NANO",
    "NANO_DIRECTORY",
    "ModelSource",
    "PipelineModel",
    "compute_sampled_digest",
    "compute_weights_digest",
    "limit_hub_timeout",
    "load",
    "resolve_model",
    "resolve_model_path",
]
