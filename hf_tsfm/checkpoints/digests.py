"""Digests that identify a model's weights. Run directories, adapters and cards store them, so they must not change."""

from hashlib import sha256

import torch
from torch import nn

SAMPLED_WEIGHT_COUNT = 4096


def compute_weights_digest(model: nn.Module) -> str:
    """Return the SHA-256 digest of every tensor's bytes."""
    digest = sha256()
    for _, tensor in sorted(model.state_dict().items()):
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def compute_sampled_digest(model: nn.Module) -> str:
    """Return a faster digest, of the first and last values of every tensor, which any training changes."""
    digest = sha256()
    for name, tensor in sorted(model.state_dict().items()):
        values = tensor.flatten()
        sample = torch.cat([values[:SAMPLED_WEIGHT_COUNT], values[-SAMPLED_WEIGHT_COUNT:]])
        digest.update(f"{name} {tuple(tensor.shape)}".encode() + sample.cpu().float().numpy().tobytes())
    return digest.hexdigest()
