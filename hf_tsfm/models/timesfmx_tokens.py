"""TimesFM-X's input tokens: causally scaled windows, and the effect that a ridge regression assigns to covariates.

Tensors are (batch, variates, tokens, ...). A token's window is its last `input_patch_length` steps followed by the
next `output_patch_length`, which are NaN except in known covariates.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from .configuration_timesfmx import TsfmTimesFmXConfig
from .scaling import Moments

MAX_Z_SCORE = 1e4
# The ridge penalty on standardized coefficients is MIN_PENALTY + PENALTY_STEPS / observed steps.
MIN_PENALTY, PENALTY_STEPS = 0.01, 4


class Regression(NamedTuple):
    """Which variates are regressed on which.

    `indices` is (batch, regressors): the variates that may be known covariates. `mask` is (batch, responses,
    regressors), where the responses are the first variates.
    """

    indices: Tensor
    mask: Tensor

    def select_regressors(self, values: Tensor) -> Tensor:
        return values[torch.arange(len(values), device=values.device)[:, None], self.indices]


class TokenStatistics(NamedTuple):
    """What is estimated from the steps up to each token.

    `count`, `mean` and `std` are (batch, variates, tokens, 1). `coefficients` is (batch, responses, tokens,
    regressors).
    """

    count: Tensor  # type: ignore[assignment]
    mean: Tensor
    std: Tensor
    coefficients: Tensor

    @classmethod
    def estimate(cls, patches: Tensor, regression: Regression) -> Self:
        """`patches` is (batch, variates, tokens, patch_length)."""
        count, mean, variance = Moments.accumulate_patches(patches)
        return cls(count, mean, variance.sqrt(), _fit_ridge(patches, regression))

    def standardize(self, windows: Tensor) -> Tensor:
        """Return z-scores. After a constant history, a z-score is the sign of the change."""
        difference = windows - self.mean
        unit = torch.where(self.std > 0, self.std, torch.where(difference == 0, 1.0, difference.abs()))
        return (difference / unit).clamp(-MAX_Z_SCORE, MAX_Z_SCORE)


def get_token_size(config: TsfmTimesFmXConfig) -> int:
    return 3 * config.window_length + config.output_patch_length


def build_tokens(windows: Tensor, statistics: TokenStatistics, regression: Regression, lookahead_start: int) -> Tensor:
    """Concatenate each window's asinh z-scores, its mask, the covariates' effect, and the effect's look-ahead mask."""
    scaled = statistics.standardize(windows).float().asinh().where(statistics.count > 0, torch.nan)
    response_count, regressor_count = regression.mask.shape[1:]
    if regressor_count:
        regressors = regression.select_regressors(windows - statistics.mean)
        effect = (statistics.coefficients.transpose(1, 2) @ regressors.nan_to_num().transpose(1, 2)).transpose(1, 2)
        std = statistics.std[:, :response_count]
        effect = (effect / std).where(std > 0, 0).clamp(-MAX_Z_SCORE, MAX_Z_SCORE).float().asinh().nan_to_num()
        is_observed = ~regressors[..., lookahead_start:].isnan()
        has_effect = torch.einsum("brk,bktw->brtw", regression.mask.float(), is_observed.float()).clamp(max=1)
        effect = F.pad(torch.cat([effect, has_effect], -1), (0, 0, 0, 0, 0, windows.shape[1] - response_count))
    else:
        effect = scaled.new_zeros(*scaled.shape[:-1], 2 * scaled.shape[-1] - lookahead_start)
    return torch.cat([scaled.nan_to_num(), (~scaled.isnan()).float(), effect], -1)


def extract_windows(values: Tensor, config: TsfmTimesFmXConfig) -> Tensor:
    """From (..., tokens * patch_length + output_patch_length) to (..., tokens, window_length)."""
    padded = F.pad(values, (config.input_patch_length - config.patch_length, 0), value=torch.nan)
    return padded.unfold(-1, config.window_length, config.patch_length)


def _fit_ridge(patches: Tensor, regression: Regression) -> Tensor:
    """Regress each response on its regressors, over the patches so far. Centering each patch removes slow trends."""
    response_count, regressor_count = regression.mask.shape[1:]
    if not regressor_count:
        return patches.new_zeros(len(patches), response_count, patches.shape[2], 0)
    responses = patches[:, :response_count, :, None]
    regressors = regression.select_regressors(patches)[:, None].transpose(2, 3)
    is_observed = ~responses.isnan()
    # (batch, responses, tokens, regressors, patch_length)
    design = _center_patches(regressors, is_observed & ~regressors.isnan())
    gram = (design @ design.mT).cumsum(2)
    covariance = (design @ _center_patches(responses, is_observed).mT).cumsum(2)
    squares = gram.diagonal(dim1=-2, dim2=-1)
    scale = torch.where((squares > 0) & regression.mask[:, :, None], squares.rsqrt(), 0)[..., None]
    penalty = MIN_PENALTY + PENALTY_STEPS / is_observed.sum(-1).cumsum(2).clamp(min=1)
    factor = torch.linalg.cholesky_ex(gram * scale * scale.mT + torch.diag_embed(penalty.expand_as(squares))).L
    solution = torch.linalg.solve_triangular(factor, covariance * scale, upper=False)
    return (torch.linalg.solve_triangular(factor.mT, solution, upper=True) * scale)[..., 0].nan_to_num()


def _center_patches(patches: Tensor, mask: Tensor) -> Tensor:
    """Subtract each patch's mean over `mask`, and zero the rest. A constant patch becomes exactly 0."""
    offsets = (patches - patches.where(mask, -torch.inf).amax(-1, keepdim=True)).where(mask, 0)
    return (offsets - offsets.sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1)) * mask
