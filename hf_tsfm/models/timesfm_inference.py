"""TimesFM's inference with prefix sharing, in which one forward pass serves many forecast origins.

The network is causal and scales by running statistics, so position i of a sequence is the forecast from that patch.
Context windows share a sequence if they start together and their ends are a whole number of patches apart.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .backend import Backend
from .context_windows import ContextWindows
from .forecast_mixin import get_batch_budget
from .outputs import Prediction
from .scaling import Moments, get_widest_float_dtype, interpolate_gaps
from .timesfm_layers import (
    KeyValueCache,
    Queries,
    SequenceGroup,
    TimesFmNetwork,
    average_flipped,
    interleave_negatives,
)


class BatchLayout(NamedTuple):
    """The indices that arrange a batch. With flip invariance, each sequence is followed by its negative.

    Attributes:
        group_shapes: For each run of like sequences: their count, their length in patches and the queries of each.
        tokens: (2, tokens): the sequence and the position of each token.
        queries: (3, queries): the sequence, the position and the token index of each query, ordered by sequence.
        origin_queries: (signs, origins): the index of each origin's query for x, and for -x.
    """

    group_shapes: tuple[tuple[int, int, int], ...]
    tokens: Tensor
    queries: Tensor
    origin_queries: Tensor


def predict_with_prefix_sharing(
    network: TimesFmNetwork, backend: Backend, windows: ContextWindows, horizon: int
) -> Iterator[tuple[np.ndarray, Prediction]]:
    """Yield the window indices of each batch, and their prediction on the network's device."""
    config, device = network.config, next(network.parameters()).device
    sign_count = 1 + config.flip_invariance
    decoded_token_count = (horizon - 1) // config.prediction_length * config.prediction_length // config.patch_length
    # For a narrow network, the outputs are larger than the activations.
    values_per_token = max(config.hidden_size, config.intermediate_size, 4 * config.patch_length)
    token_budget = get_batch_budget(device) // values_per_token // sign_count * (2 if decoded_token_count else 1)

    # In a longer sequence, a gap at the cutoff would be interpolated towards a later value.
    is_isolated = windows.ends_in_gap if config.missing == "interpolate" else None
    max_origins = max(token_budget // (1 + decoded_token_count), 1)
    order, offsets = windows.group_by_prefix(config.patch_length, max_origins, is_isolated)
    patch_counts = -(-windows.lengths // config.patch_length)
    origin_counts, longest_windows = np.diff(offsets), order[offsets[1:] - 1]
    lengths = patch_counts[longest_windows]

    def predict_batch(sequences: np.ndarray) -> tuple[np.ndarray, Prediction]:
        padded_lengths = _pad_to_buckets(lengths[sequences], device)
        by_shape = np.lexsort((origin_counts[sequences], padded_lengths))
        sequences, padded_lengths = sequences[by_shape], padded_lengths[by_shape]
        counts = origin_counts[sequences]
        indices = order[np.repeat(offsets[sequences], counts) + _get_positions(counts)]
        layout = _build_layout(padded_lengths, counts, patch_counts[indices] - 1, sign_count)
        values = windows[longest_windows[sequences]].to_padded_tensor(lengths[sequences] * config.patch_length)[:, 0]
        if get_widest_float_dtype(device) == torch.float64:
            return indices, backend.run(_decode, network, values, layout, horizon)
        # Centering first keeps the detail of a high level on devices without float64.
        center = values.gather(1, values.isnan().byte().argmin(1, keepdim=True)) * (config.scaling != "none")
        prediction = backend.run(_decode, network, (values - center).float(), layout, horizon)
        return indices, prediction.shift(center.repeat_interleave(torch.from_numpy(counts), dim=0)[..., None])

    batches = windows.iter_batches(lengths + origin_counts * (decoded_token_count + 1) - 1, token_budget)
    return (result for _, result in backend.map_batches(predict_batch, batches))


def _pad_to_buckets(lengths: np.ndarray, device: torch.device) -> np.ndarray:
    """On an accelerator, raise each length to the largest one that rounds up to the same power of two.

    Attention launches kernels for each distinct length. Padding follows the values, so causal attention hides it.
    """
    if device.type == "cpu":
        return lengths
    buckets = np.ceil(np.log2(lengths)).astype(int)
    max_lengths = np.zeros(buckets.max() + 1, dtype=lengths.dtype)
    np.maximum.at(max_lengths, buckets, lengths)
    return max_lengths[buckets]


def _get_positions(lengths: np.ndarray) -> np.ndarray:
    """Concatenate `arange(length)` for each length."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


def _build_layout(lengths: np.ndarray, origin_counts: np.ndarray, origins: np.ndarray, sign_count: int) -> BatchLayout:
    """Lay out sequences of `lengths` patches. `origins` holds the last patch of each origin, ordered by sequence."""
    boundaries = [0, *np.flatnonzero((np.diff(lengths) != 0) | (np.diff(origin_counts) != 0)) + 1, len(lengths)]
    group_shapes = tuple(
        (int(stop - start) * sign_count, int(lengths[start]), int(origin_counts[start]))
        for start, stop in pairwise(boundaries)
    )
    sequences = (
        np.repeat(np.arange(len(lengths)), origin_counts) * sign_count + np.arange(sign_count)[:, None]
    ).ravel()
    order = np.argsort(sequences, kind="stable")
    sequences, positions, lengths = sequences[order], np.tile(origins, sign_count)[order], lengths.repeat(sign_count)
    tokens = np.stack([np.repeat(np.arange(len(lengths)), lengths), _get_positions(lengths)])
    queries = np.stack([sequences, positions, (lengths.cumsum() - lengths)[sequences] + positions])
    origin_queries = np.argsort(order).reshape(sign_count, -1)
    return BatchLayout(group_shapes, *map(torch.from_numpy, (tokens, queries, origin_queries)))


def _decode(network: TimesFmNetwork, values: Tensor, layout: BatchLayout, horizon: int) -> Prediction:
    """Forecast (origins, horizon, 1) from `values` (sequences, time), which are padded with NaN at the end."""
    config = network.config
    values = interpolate_gaps(values) if config.missing == "interpolate" else values
    patches = (interleave_negatives(values) if config.flip_invariance else values).unflatten(
        1, (-1, config.patch_length)
    )
    step_count, tokens_per_step = (
        (horizon - 1) // config.prediction_length,
        config.prediction_length // config.patch_length,
    )
    capacities = [
        length + query_count * tokens_per_step * step_count for _, length, query_count in layout.group_shapes
    ]
    caches = [KeyValueCache(capacities) for _ in network.layers] if step_count else None

    query_sequences, query_positions, query_indices = layout.queries
    grouped_positions = query_positions.split([count * query_count for count, _, query_count in layout.group_shapes])
    # For each group, (sequences, queries, length): the patches that each query attends to.
    prefix_masks = [
        torch.arange(length, device=values.device) <= positions.view(count, -1, 1)
        for (count, length, _), positions in zip(layout.group_shapes, grouped_positions, strict=True)
    ]
    moments = Moments.accumulate_patches(patches)
    hidden = network(
        moments.to_scale(config.scaling).apply(patches)[layout.tokens.unbind()],
        layout.tokens[1],
        [SequenceGroup(count, length) for count, length, _ in layout.group_shapes],
        Queries(query_indices, _to_groups(prefix_masks)),
        caches,
    )
    moments = moments.select(query_sequences, query_positions)
    scale = moments.to_scale(config.scaling)
    step_outputs = [scale.restore(network.apply_point_head(hidden))]
    quantile_outputs = network.apply_quantile_head(hidden, horizon)
    quantile_outputs = step_outputs[0] if quantile_outputs is None else scale.restore(quantile_outputs[:, :horizon])

    # Each decoding step appends every origin's last medians as a branch of the sequence.
    for step in range(step_count):
        patches = Prediction.from_heads(step_outputs[-1], config.quantile_levels).point.unflatten(
            1, (tokens_per_step, -1)
        )
        moments = Moments.accumulate_patches(patches, Moments(*(part[:, None] for part in moments)))
        masks = [_build_branch_mask(mask, tokens_per_step, step) for mask in prefix_masks]
        positions = query_positions[:, None] + 1 + step * tokens_per_step
        last_tokens = slice(tokens_per_step - 1, None, tokens_per_step)
        hidden = network(
            moments.to_scale(config.scaling).apply(patches).flatten(0, 1),
            (positions + torch.arange(tokens_per_step, device=values.device)).flatten(),
            _to_groups(masks),
            Queries(
                torch.arange(len(patches) * tokens_per_step, device=values.device)[last_tokens],
                _to_groups([mask[:, last_tokens] for mask in masks]),
            ),
            caches,
        )
        moments = Moments(*(part[:, -1] for part in moments))
        step_outputs.append(moments.to_scale(config.scaling).restore(network.apply_point_head(hidden)))

    outputs, quantile_outputs = (part[:, :horizon, None] for part in (torch.cat(step_outputs, 1), quantile_outputs))
    if config.flip_invariance:
        outputs, quantile_outputs = (
            average_flipped(*part[layout.origin_queries]) for part in (outputs, quantile_outputs)
        )
    return Prediction.from_heads(outputs, config.quantile_levels, quantile_outputs)


def _to_groups(masks: list[Tensor]) -> list[SequenceGroup]:
    return [SequenceGroup(mask.shape[0], mask.shape[1], mask[:, None]) for mask in masks]


def _build_branch_mask(prefix_mask: Tensor, tokens_per_step: int, step: int) -> Tensor:
    """Return the mask (sequences, origins * tokens_per_step, keys) of decoding step `step`.

    A token attends to its origin's prefix, to that origin's earlier steps, and causally to the present step.
    """
    origin = torch.arange(prefix_mask.shape[1] * tokens_per_step, device=prefix_mask.device) // tokens_per_step
    is_same_origin = origin[:, None] == origin
    branch_mask = torch.cat([is_same_origin.repeat(1, step), is_same_origin.tril()], dim=1)
    prefix_mask = prefix_mask[:, :, None].expand(-1, -1, tokens_per_step, -1).flatten(1, 2)
    return torch.cat([prefix_mask, branch_mask.expand(len(prefix_mask), -1, -1)], dim=2)
