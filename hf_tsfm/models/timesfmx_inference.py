"""TimesFM-X's inference, in which one causal forward pass serves every cutoff of a group."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .backend import Backend
from .configuration_timesfmx import TsfmTimesFmXConfig
from .context_windows import ContextWindows
from .outputs import Prediction
from .quantiles import estimate_mean
from .request import VariateRole
from .scaling import get_widest_float_dtype
from .timesfmx_network import KeysAndValues, TimesFmXNetwork
from .timesfmx_tokens import Regression, TokenStatistics, build_tokens, extract_windows

# Bounds the masked tokens of one pass, and the copies of its keys and values that they attend to.
MAX_BRANCH_TOKENS = 2048
# A level outside 0.05 to 0.95 lies within 20 std of the mean, or 1.4 asinh units of the nearest level inside.
MIN_TAIL_BOUND, MAX_TAIL_DISTANCE = math.asinh(20), 1.4


def iter_predictions(
    network: TimesFmXNetwork, backend: Backend, windows: ContextWindows, horizon: int, token_budget: int
) -> Iterator[tuple[np.ndarray, Prediction]]:
    """Iterate over window indices and their (windows, horizon, targets) predictions, for batches of shared passes."""
    config, target_count = network.config, windows.target_count
    stride, masked_count = config.patch_length, config.count_masked_tokens(horizon)
    max_origins = max(MAX_BRANCH_TOKENS // (masked_count * len(windows.roles) or 1), 1)
    order, offsets = windows.group_by_prefix(stride, max_origins)
    longest, origin_counts = order[offsets[1:] - 1], np.diff(offsets)
    token_counts = -(-windows.lengths // stride)
    sizes = (token_counts[longest] + masked_count * origin_counts) * len(windows.roles)
    known_count = int(np.count_nonzero(windows.roles == VariateRole.KNOWN_COVARIATE))
    future_length = masked_count * stride + config.output_patch_length

    def predict_batch(passes: np.ndarray) -> tuple[np.ndarray, Prediction]:
        indices = np.concatenate([order[offsets[index] : offsets[index + 1]] for index in passes])
        batch, lengths = windows[longest[passes]], token_counts[longest[passes]] * stride
        values = F.pad(batch.to_padded_tensor(lengths), (0, future_length), value=torch.nan)
        if known_count:
            steps = torch.from_numpy(lengths)[:, None, None] + torch.arange(future_length)
            values.scatter_(2, steps.expand(-1, values.shape[1], -1), batch.get_known_future(future_length))
        pass_indices = np.arange(len(passes)).repeat(origin_counts[passes])
        arguments = (
            torch.from_numpy(np.stack([pass_indices, token_counts[indices] - 1])),
            horizon,
            target_count,
            known_count,
        )
        if get_widest_float_dtype(backend.model.device) == torch.float64:
            return indices, backend.run(predict_origins, network, values, *arguments)
        # Centering keeps the detail of a high level on devices without float64.
        center = values.gather(2, values.isnan().byte().argmin(2, keepdim=True)).nan_to_num()
        prediction = backend.run(predict_origins, network, (values - center).float(), *arguments)
        return indices, prediction.shift(center[pass_indices, :target_count].mT)

    return (result for _, result in backend.map_batches(predict_batch, windows.iter_batches(sizes, token_budget)))


def predict_origins(
    network: TimesFmXNetwork, values: Tensor, origins: Tensor, horizon: int, target_count: int, known_count: int
) -> Prediction:
    """Predict (origins, horizon, targets) in the input's units.

    Args:
        values: (passes, variates, time): targets, then past covariates, then known covariates. The time axis holds
            the context, the masked tokens' patches and one output patch.
        origins: (2, origins): the pass and the token at which each forecast starts.
    """
    config, device, (pass_count, variate_count, _) = network.config, values.device, values.shape
    masked_count, (passes, tokens) = config.count_masked_tokens(horizon), origins
    variates = torch.arange(variate_count, device=device)
    is_known = (variates >= variate_count - known_count)[:, None, None]
    steps = torch.arange(-config.input_patch_length, config.output_patch_length, device=device)
    # Every token looks equally far ahead, so its input does not depend on the cutoff.
    is_visible = (steps < 0) | (is_known & (steps < horizon))
    windows = extract_windows(values, config)
    token_count = windows.shape[2] - masked_count

    def create_layout(count: int) -> tuple[Regression, Tensor]:
        ones = torch.ones((), dtype=torch.bool, device=device)
        indices = variates[variate_count - known_count :].expand(count, -1)
        regression = Regression(indices, ones.expand(count, variate_count - known_count, known_count))
        return regression, ones.expand(count, variate_count, variate_count)

    regression, same_group = create_layout(pass_count)
    patches = values[..., : token_count * config.patch_length].unflatten(2, (token_count, -1))
    statistics = TokenStatistics.estimate(patches, regression)
    context_windows = windows[:, :, :token_count].where(is_visible, torch.nan)
    inputs = build_tokens(context_windows, statistics, regression, config.input_patch_length)
    sequences = passes[:, None] * variate_count + variates
    cache: list[KeysAndValues] | None = [] if masked_count else None
    readout = (sequences[:, :target_count] * token_count + tokens[:, None]).flatten()
    hidden = network(inputs, same_group, cache, readout=readout).unflatten(0, (-1, target_count, 1))
    statistics = TokenStatistics(*(part[passes, :, tokens, None] for part in statistics))

    if cache is not None:
        regression, same_group = create_layout(len(passes))
        offsets = torch.arange(1, masked_count + 1, device=device)
        lead_times = offsets[:, None] * config.patch_length + steps
        is_visible = is_visible & ((lead_times < 0) | (is_known & (lead_times < horizon)))
        branch_windows = windows[passes[:, None], :, tokens[:, None] + offsets].transpose(1, 2)
        inputs = build_tokens(
            branch_windows.where(is_visible, torch.nan), statistics, regression, config.input_patch_length
        )
        branch = cache, sequences.flatten(), tokens[:, None].expand_as(sequences).flatten()
        branch_hidden = network(inputs, same_group, branch=branch).unflatten(0, sequences.shape)
        hidden = torch.cat([hidden, branch_hidden[:, :target_count]], 2)
    mean, std = statistics.mean[:, :target_count], statistics.std[:, :target_count]
    return decode_outputs(network.apply_head(hidden), mean, std, horizon, config)


def decode_outputs(outputs: Tensor, mean: Tensor, std: Tensor, horizon: int, config: TsfmTimesFmXConfig) -> Prediction:
    """Join the origin's and the masked tokens' outputs into a (batch, horizon, variates) prediction.

    `outputs` is (batch, variates, 1 + masked tokens, 1 + levels, output_patch_length). `mean` and `std` are those of
    the origin, (batch, variates, 1, 1).
    """
    scores = outputs[:, :, 0]
    if outputs.shape[2] > 1:
        patches = outputs.split(config.patch_length, -1)
        # Patch k of token t predicts the same steps as patch 0 of token t + k.
        overlapping = [patch[:, :, len(patches) - k : outputs.shape[2] - k] for k, patch in enumerate(patches)]
        scores = torch.cat([scores, torch.stack(overlapping).mean(0).transpose(2, 3).flatten(3)], -1)
    levels = config.quantile_levels or ()
    quantiles = _limit_tails(scores[:, :, 1:, :horizon], levels).clamp(-20, 20).sinh()
    scores = torch.cat([_limit_mean(scores[:, :, 0, :horizon], quantiles.mT, levels)[:, :, None], quantiles], 2)
    values = torch.addcmul(mean, scores.to(mean.dtype), std)
    return Prediction.from_heads(values.permute(0, 3, 1, 2), config.quantile_levels)


def _limit_mean(mean: Tensor, quantiles: Tensor, levels: Sequence[float]) -> Tensor:
    """Keep `mean` no further from the mean of (..., levels) `quantiles` than their median is.

    The mean's head is the better estimate for a skewed distribution, but misses a sharp season that the quantiles
    follow. Quantiles that span less than 95% of the distribution do not limit it.
    """
    if levels[0] > 0.025 or levels[-1] < 0.975:
        return mean
    center = estimate_mean(quantiles, levels)
    radius = (center - quantiles[..., levels.index(0.5)]).abs()
    return mean.maximum(center - radius).minimum(center + radius)


def _limit_tails(scores: Tensor, levels: Sequence[float]) -> Tensor:
    """Bound the outer levels of (batch, variates, levels, steps) in asinh units, since sinh amplifies their error."""
    inside = [index for index, level in enumerate(levels) if 0.05 <= level <= 0.95]
    start, stop = inside[0], inside[-1] + 1
    lower_bound = (scores[:, :, start : start + 1] - MAX_TAIL_DISTANCE).clamp(max=-MIN_TAIL_BOUND)
    upper_bound = (scores[:, :, stop - 1 : stop] + MAX_TAIL_DISTANCE).clamp(min=MIN_TAIL_BOUND)
    lower, upper = scores[:, :, :start].maximum(lower_bound), scores[:, :, stop:].minimum(upper_bound)
    return torch.cat([lower, scores[:, :, start:stop], upper], 2)
