"""Muon for the hidden weight matrices and AdamW for all other parameters, as one optimizer."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

MOMENTUM = 0.95
# Keller Jordan's quintic iteration, which moves all singular values close to 1.
NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5
ADAMW_UPDATE_RMS = 0.2


def get_transformer_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Return the modules that `model._no_split_modules` names."""
    return [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon's updates are scaled to the RMS of AdamW's, so both use one learning rate.

    `torch.optim.Muon` launches the iteration once per matrix and always in bf16, which takes seconds per step on a CPU
    without bf16 instructions. Here all matrices of one shape share each matmul.
    """

    def __init__(self, model: PreTrainedModel, decayed_names: Collection[str], lr: float, weight_decay: float) -> None:
        modules = [module for layer in get_transformer_layers(model) for module in layer.modules()]
        matrix_ids = {id(module.weight) for module in modules if isinstance(module, nn.Linear)}
        groups: list[dict[str, Any]] = [
            {"params": [], "lr": lr, "weight_decay": decay} for decay in (weight_decay, weight_decay, 0.0)
        ]
        muon_group, decayed_group, undecayed_group = groups
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                adamw_group = decayed_group if name in decayed_names else undecayed_group
                (muon_group if id(parameter) in matrix_ids else adamw_group)["params"].append(parameter)
        self.adamw = torch.optim.AdamW([decayed_group, undecayed_group], lr, fused=True)
        super().__init__([muon_group, *self.adamw.param_groups], {})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        # `load_state_dict` replaces `param_groups` and `state`, so AdamW receives them again at each step.
        muon_group, *self.adamw.param_groups = self.param_groups
        self.adamw.state = self.state
        self.adamw.step()
        weights_by_shape = defaultdict(list)
        for weight in muon_group["params"]:
            if weight.grad is not None:
                weights_by_shape[weight.shape].append(weight)
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
        for shape, weights in weights_by_shape.items():
            gradients = [weight.grad for weight in weights]
            momenta = [self.state[weight]["momentum"] for weight in weights]
            torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
            nesterov_momenta = torch.stack(gradients).lerp(torch.stack(momenta), MOMENTUM)
            # The multi-tensor kernels require the dtype and strides of the weights.
            updates = _orthogonalize(nesterov_momenta).to(weights[0].dtype).contiguous()
            step_size = muon_group["lr"] * ADAMW_UPDATE_RMS * max(shape) ** 0.5
            torch._foreach_mul_(weights, 1 - muon_group["lr"] * muon_group["weight_decay"])
            torch._foreach_add_(weights, updates.unbind(), alpha=-step_size)


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Approximate the nearest semi-orthogonal matrix to each of `matrices` (count, rows, columns)."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT).mT
    matrices = matrices / matrices.square().sum((1, 2), keepdim=True).sqrt().clamp(min=1e-7)
    if not matrices.is_cpu or torch.cpu.get_capabilities().get("avx512_bf16"):
        matrices = matrices.bfloat16()
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        matrices = torch.baddbmm(matrices, gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), matrices, beta=linear)
    return matrices
