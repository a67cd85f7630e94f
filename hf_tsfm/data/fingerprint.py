"""Record the rows that a model was fitted on, and find them again in a table.

A fingerprint holds anchors, each with the number of steps that the fit saw after it. Finding any anchor in a series
shows where the fit ended, whatever the series is called and wherever it now starts or stops. There are two kinds:

- The hash of a *run*: consecutive changes of value, with the steps between them. It matches exactly.
- A *sketch*: random projections of a window's standardized differences. It matches after a·x + b and rounding.
"""

from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from ..utils.parallel import map_chunks
from .panel import Panel

VERSION = 2
KEY = "fingerprints"
MAX_RUNS = 32_768
"""Of each kind, shared among the series. Each series keeps its first and last run even beyond this."""
RUN_DTYPE = np.dtype([("hash", "<u8"), ("steps_after", "<u4")])
CHUNK_VALUES = 1 << 18

MAX_SKETCHES, MAX_SKETCHES_PER_SERIES = 4_096, 16
SKETCH_STEPS, SKETCH_SIZE = 24, 16
SKETCH_DTYPE = np.dtype([("end", "<i8"), ("steps_after", "<u4"), ("noise", "<f2"), ("vector", "<f2", SKETCH_SIZE)])
FALSE_MATCH_PROBABILITY = 1e-6

Result = TypeVar("Result")


class RunKind(NamedTuple):
    changes: int
    mantissa_bits: int
    max_per_series: int
    is_dated: bool = False
    is_unitless: bool = False


# Long runs survive a cast to float32 and a shift of the dates. Short runs serve short series and small changes at a
# high level; they include their date, or they would match other data by chance. Unitless runs hash the ratios of
# successive changes, and serve sparse counts in other units, which have too few distinct values for a sketch.
RUN_KINDS = {
    "long": RunKind(32, 23, 64),
    "short": RunKind(8, 36, 2, is_dated=True),
    "unitless": RunKind(32, 10, 16, is_unitless=True),
}


def add_fingerprint(
    provenance: Mapping[str, Any] | None, panel: Panel, ends: np.ndarray | None = None
) -> dict[str, Any]:
    """Return a model's provenance after a fit on the first `ends[i]` steps of each series; by default, on all.

    Include the validation rows, since they selected the checkpoint. Earlier fingerprints are kept.
    """
    ends = panel.lengths if ends is None else np.clip(ends, 0, panel.lengths)
    # Among all pairs of series in two tables of this size, a run with this much information is unlikely to repeat.
    min_bits = np.log2(len(panel) ** 2 / FALSE_MATCH_PROBABILITY)
    start_periods, runs_per_series = _get_start_periods(panel), max(MAX_RUNS // len(panel), 2)

    def select_runs(chunk: slice) -> dict[str, pd.DataFrame]:
        selected, needs_runs = {}, np.ones(chunk.stop - chunk.start, dtype=bool)
        for name, kind in RUN_KINDS.items():
            runs = _hash_runs(panel.values, panel.offsets, start_periods, chunk, kind, min_bits)
            series = runs["series"].to_numpy() - chunk.start
            is_kept = (runs["end"].to_numpy() <= ends[chunk][series]) & needs_runs[series]
            runs, counts = runs[is_kept], np.bincount(series[is_kept], minlength=len(needs_runs))
            indices = _space_evenly(counts, min(runs_per_series, kind.max_per_series))
            selected[name] = _find_first_occurrences(runs, pd.Index(runs["hash"].to_numpy()[indices]).unique())
            if 2 * len(panel) > MAX_RUNS:
                needs_runs &= counts == 0
        return selected

    chunks = _map_series_chunks(select_runs, panel.offsets)
    arrays = {"sketches": _select_sketches(panel, ends)}
    for name in RUN_KINDS:
        runs = pd.concat([chunk[name] for chunk in chunks], ignore_index=True)
        steps_after = (ends[runs["series"]] - runs["end"]).groupby(runs["hash"]).min()
        arrays[name] = np.rec.fromarrays([steps_after.index, steps_after], dtype=RUN_DTYPE)
    fingerprint = {"version": VERSION} | {name: b64encode(array.tobytes()).decode() for name, array in arrays.items()}
    provenance = dict(provenance or {})
    return provenance | {KEY: [*provenance.get(KEY, []), fingerprint]}


def count_fitted_steps(provenance: Mapping[str, Any] | None, panel: Panel) -> np.ndarray:
    """Count the leading steps of each series that a fit has seen. The count can exceed the series' length."""
    fingerprints = _get_fingerprints(provenance)
    fitted_steps = _match_runs(fingerprints, panel.values, panel.offsets, _get_start_periods(panel))
    for fingerprint in fingerprints:
        sketched_steps = _match_sketches(_decode(fingerprint, "sketches", SKETCH_DTYPE), panel)
        fitted_steps = np.maximum(fitted_steps, sketched_steps)
    return fitted_steps


def count_fitted_rows(provenance: Mapping[str, Any] | None, columns: np.ndarray) -> int:
    """Return the maximum of `count_fitted_steps` over the channels of an undated (rows, channels) array."""
    offsets = np.arange(columns.shape[1] + 1) * len(columns)
    return int(_match_runs(_get_fingerprints(provenance), columns.T.ravel(), offsets, None).max())


def _get_fingerprints(provenance: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    fingerprints = list((provenance or {}).get(KEY) or [])
    if (version := max((fingerprint["version"] for fingerprint in fingerprints), default=0)) > VERSION:
        raise ValueError(f"This model's fingerprints have version {version}. Upgrade hf_tsfm to backtest it.")
    return fingerprints


def _decode(fingerprint: Mapping[str, Any], name: str, dtype: np.dtype) -> np.ndarray:
    """Version 1 has no unitless runs and no sketches."""
    return np.frombuffer(b64decode(fingerprint.get(name, "")), dtype)


def _get_start_periods(panel: Panel) -> np.ndarray | None:
    """Return the calendar index of each series' first step, or None for a table with no dates."""
    return None if panel.freq is None else panel.timeline.starts // panel.timeline.frequency.stride


def _map_series_chunks(function: Callable[[slice], Result], offsets: np.ndarray) -> list[Result]:
    count = len(offsets) - 1
    return map_chunks(function, count, max(CHUNK_VALUES * count // int(offsets[-1]), 1))


def _space_evenly(counts: np.ndarray, size: int) -> np.ndarray:
    """Return `size` flat indices into each consecutive segment of length `counts[i]`, its first and last included."""
    starts, counts = (counts.cumsum() - counts)[counts > 0], counts[counts > 0]
    return (starts[:, None] + (counts[:, None] - 1) * np.arange(size) // (size - 1)).ravel()


def _match_runs(
    fingerprints: list[dict[str, Any]], values: np.ndarray, offsets: np.ndarray, start_periods: np.ndarray | None
) -> np.ndarray:
    def search(name: str, kind: RunKind) -> pd.DataFrame:
        records = [pd.DataFrame(_decode(fingerprint, name, RUN_DTYPE)) for fingerprint in fingerprints]
        entries = pd.concat(records, keys=range(len(records)), names=["fit", None]).reset_index("fit")
        hashes = pd.Index(entries["hash"].unique())
        # pandas builds an index's hash table on first use, which is not thread-safe.
        hashes.get_indexer(np.zeros(1, dtype=np.uint64))
        chunks = _map_series_chunks(
            lambda chunk: _find_first_occurrences(_hash_runs(values, offsets, start_periods, chunk, kind), hashes),
            offsets,
        )
        return pd.concat(chunks).merge(entries)

    fitted_steps = np.zeros(len(offsets) - 1, dtype=np.int64)
    if fingerprints:
        matches = pd.concat(search(name, kind) for name, kind in RUN_KINDS.items())
        # The latest match is the nearest to a fit's end, so rows added or dropped before it have no effect.
        latest = matches.sort_values("end").drop_duplicates(["fit", "series"], keep="last")
        np.maximum.at(fitted_steps, latest["series"].to_numpy(), (latest["end"] + latest["steps_after"]).to_numpy())
    return fitted_steps


def _hash_runs(
    values: np.ndarray,
    offsets: np.ndarray,
    start_periods: np.ndarray | None,
    chunk: slice,
    kind: RunKind,
    min_bits: float = 0,
) -> pd.DataFrame:
    """Return every run in a chunk of series: its `series`, its `hash`, and `end`, the steps up to its last change."""
    bounds = offsets[chunk.start : chunk.stop + 1]
    is_observed = ~np.isnan(values[bounds[0] : bounds[-1]])
    rows = bounds[0] + np.flatnonzero(is_observed)
    series = np.repeat(np.arange(chunk.start, chunk.stop), np.diff(bounds))[is_observed]
    # Rounding hides the last digits, in which two parsers of one CSV file can differ.
    words = _round_mantissa(values[rows], 36 if kind.is_unitless else kind.mantissa_bits)
    is_change = np.ones(len(rows), dtype=bool)
    is_change[1:] = (words[1:] != words[:-1]) | (series[1:] != series[:-1])
    rows, series, words = rows[is_change], series[is_change], words[is_change]
    intervals = np.diff(rows, prepend=0) * (np.diff(series, prepend=-1) == 0)
    if kind.is_unitless:
        with np.errstate(all="ignore"):
            differences = np.diff(values[rows])
            words = _round_mantissa(differences[1:] / differences[:-1], kind.mantissa_bits)
        has_ratio = series[2:] == series[:-2]
        rows, series, intervals = (array[2:][has_ratio] for array in (rows, series, intervals))
        words = words[has_ratio]
    changes = _mix_bits(_mix_bits(words) + intervals.view(np.uint64))

    hashes, length = changes, 1
    while length < kind.changes:
        hashes = _mix_bits(_mix_bits(hashes[:-length]) + hashes[length:])
        length *= 2
    is_valid = series[: len(hashes)] == series[length - 1 :]
    if min_bits:
        # A run of common changes, as in sparse counts, would also occur in other data.
        codes = pd.factorize(changes)[0]
        bits = np.append(0, np.log2(len(codes) / np.bincount(codes))[codes].cumsum())
        is_valid &= bits[length:] - bits[:-length] >= min_bits
    series, hashes = series[length - 1 :][is_valid], hashes[is_valid]
    ends = rows[length - 1 :][is_valid] + 1 - offsets[series]
    if kind.is_dated and start_periods is not None:
        hashes = _mix_bits(hashes + (start_periods[series] + ends).astype(np.uint64))
    return pd.DataFrame({"series": series, "hash": hashes, "end": ends}, copy=False)


def _round_mantissa(values: np.ndarray, bits: int) -> np.ndarray:
    """Return float64 values as integers with `bits` bits of mantissa. Adding 0.0 turns -0.0 into 0.0."""
    return ((values + 0.0).view(np.uint64) + (1 << (51 - bits))) >> (52 - bits)


def _mix_bits(words: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's finalizer. Saved fingerprints must not depend on a library's choice of hash function."""
    words = words ^ (words >> 30)
    words *= 0xBF58476D1CE4E5B9
    words ^= words >> 27
    words *= 0x94D049BB133111EB
    words ^= words >> 31
    return words


def _find_first_occurrences(runs: pd.DataFrame, hashes: pd.Index) -> pd.DataFrame:
    """Only a run's first occurrence in a series counts, or a periodic series would never have an unfitted row."""
    return runs[hashes.get_indexer(pd.Index(runs["hash"])) >= 0].drop_duplicates(["series", "hash"])


def _select_sketches(panel: Panel, ends: np.ndarray) -> np.ndarray:
    """Sketch evenly spaced windows of up to `MAX_SKETCHES` / 2 series, from each one's first steps to `ends`."""
    series = np.flatnonzero(ends > SKETCH_STEPS)
    series = series[:: max(-(-2 * len(series) // MAX_SKETCHES), 1)]
    count = min(MAX_SKETCHES // max(len(series), 1), MAX_SKETCHES_PER_SERIES)
    stops = np.linspace(SKETCH_STEPS + 1, ends[series], count, axis=1).astype(np.int64)
    series, stops = np.unique([series.repeat(count), stops.ravel()], axis=1)
    is_valid, vectors, noise = _compute_sketches(panel, series, stops)
    series, stops, start_periods = series[is_valid], stops[is_valid], _get_start_periods(panel)
    sketches = np.zeros(len(series), SKETCH_DTYPE)
    sketches["end"] = stops if start_periods is None else stops + start_periods[series]
    sketches["steps_after"], sketches["noise"], sketches["vector"] = ends[series] - stops, noise, vectors
    return sketches


def _match_sketches(sketches: np.ndarray, panel: Panel) -> np.ndarray:
    """Compare each sketch with every series' window at the same dates, allowing for the rounding of both."""
    from scipy.spatial import KDTree
    from scipy.special import gammaincinv

    fitted_steps, start_periods = np.zeros(len(panel), dtype=np.int64), _get_start_periods(panel)
    # Between unrelated windows, a quarter of the squared distance is gamma-distributed with shape SKETCH_SIZE / 2.
    pair_count = max(2 * len(sketches) * len(panel), 1)
    max_distance = 2 * np.sqrt(gammaincinv(SKETCH_SIZE / 2, FALSE_MATCH_PROBABILITY / pair_count))
    for end in np.unique(sketches["end"]):
        stops = np.broadcast_to(end - (0 if start_periods is None else start_periods), len(panel))
        series = np.flatnonzero((stops > SKETCH_STEPS) & (stops <= panel.lengths))
        is_valid, vectors, noise = _compute_sketches(panel, series, stops[series])
        series, candidates = series[is_valid], sketches[sketches["end"] == end]
        # The negated vectors match a negative scale factor.
        tree = KDTree(np.concatenate([candidates["vector"], -candidates["vector"]]))
        distances, indices = tree.query(vectors, distance_upper_bound=max_distance)
        nearest = candidates[indices % len(candidates)]
        is_match = distances < np.sqrt(SKETCH_SIZE) * (
            1.5 * np.hypot(noise, nearest["noise"]) + np.finfo(np.float16).eps
        )
        fitted_steps[series[is_match]] = (stops[series] + nearest["steps_after"])[is_match]
    return fitted_steps


def _compute_sketches(panel: Panel, series: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, ...]:
    """Sketch the last `SKETCH_STEPS` differences before each of `stops`.

    Returns:
        A mask of the windows that are distinctive enough; their vectors, (windows, SKETCH_SIZE), whose entries have
        a variance near 1; and the standard deviation that rounding to the window's resolution adds to an entry.
    """
    windows = panel.values[(panel.offsets[series] + stops)[:, None] + np.arange(-SKETCH_STEPS - 1, 0)]
    with np.errstate(all="ignore"):
        differences, gaps = np.diff(windows), np.diff(np.sort(windows))
        is_observed = np.isfinite(differences)
        mean = np.sum(differences, axis=1, where=is_observed, keepdims=True) / is_observed.sum(axis=1, keepdims=True)
        centered = np.where(is_observed, differences - mean, 0)
        std = centered.std(axis=1)
        standardized = centered / std[:, None]
        # A straight line, a few distinct values or one dominant spike would also match other series.
        is_valid = std > 1e-12 * np.max(np.abs(windows), axis=1, where=np.isfinite(windows), initial=0)
        is_valid &= ((gaps > 0).sum(axis=1) >= 5) & (np.median(np.abs(standardized), axis=1) > 0.3)
        # Gaps between sorted values are multiples of the resolution, and so are the gaps between those gaps.
        multiples = np.hstack([gaps, np.diff(np.sort(gaps))]) / std[:, None]
        noise = np.min(multiples, axis=1, where=multiples > 1e-4, initial=np.inf) / np.sqrt(6)
    words = _mix_bits(np.arange(1, SKETCH_STEPS * SKETCH_SIZE + 1, dtype=np.uint64))
    projection = ((words >> 63) * 2.0 - 1).reshape(SKETCH_STEPS, SKETCH_SIZE) / np.sqrt(SKETCH_STEPS)
    return is_valid, standardized[is_valid] @ projection, noise[is_valid]
