"""Validate each series' history before a cutoff, and its known covariates over the horizon."""

from collections.abc import Iterator

import numpy as np

from ..data.tables import Panel
from ..models.histories import iter_history_errors


def iter_validation_failures(
    panel: Panel, series: np.ndarray, cutoffs: np.ndarray, horizon: int, context_length: int
) -> Iterator[tuple[np.ndarray, str]]:
    """For each violated rule, yield a mask of the (series, cutoff) pairs and a sentence about the first of them."""
    for is_invalid, problem in iter_history_errors(panel.values, panel.offsets, series, cutoffs, context_length):
        if is_invalid.any():
            yield is_invalid, f"Series {panel.format_name(series[is_invalid.argmax()])} {problem}."
    if not (known := panel.covariates):
        return
    # Past a series' end, each step of the horizon needs a value of every known covariate.
    first_steps, row_starts = np.maximum(cutoffs, panel.lengths[series]), known.starts[series]
    missing_rows = np.append(np.flatnonzero(np.isnan(known.values).any(axis=1)), len(known.values))
    next_missing = missing_rows.take(np.searchsorted(missing_rows, row_starts + first_steps), mode="clip") - row_starts
    missing_steps = np.maximum(np.minimum(next_missing, known.lengths[series]), first_steps)
    if (is_invalid := missing_steps < cutoffs + horizon).any():
        index, step, cutoff = (array[is_invalid.argmax()] for array in (series, missing_steps, cutoffs))
        name = known.names[np.isnan(known.get_values([index], [step])[0]).argmax()]
        yield (
            is_invalid,
            f"Series {panel.format_name(index)} has no value of the covariate {name!r} for "
            f"{panel.get_timestamps(index, step).astype(str)[0]}, step {step - cutoff + 1} of {horizon}. Give every "
            "step's covariates in the future table or in trailing rows with a blank target.",
        )
