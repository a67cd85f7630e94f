"""`hf_tsfm.variable_weights`: the variable selection weights of a TFT on a table."""

from typing import Unpack

import numpy as np
import pandas as pd
import torch

from ...checkpoints import ModelSource, resolve_model
from ...data.tables import TableKeywords, TableOptions, read_panel
from ...data.tables.io.sources import TableSource
from ...data.windows import Window
from ...models.scaling import get_widest_float_dtype
from ..forecaster import Forecaster
from ..groups import SeriesGroups
from .native import ROLES, NativeCovariates

BATCH_COUNT, BATCH_SIZE = 8, 32


def variable_weights(table: TableSource, model: ModelSource, **options: Unpack[TableKeywords]) -> pd.DataFrame:
    """Average a TFT's selection weights over a fixed sample of the table's windows.

    Args:
        table: As for `forecast`, with the covariates named as they were for `fit`. It needs no future values.
        **options: The table options.

    Returns:
        A row for each `variable` of each `input` (`past`, `future` or `static`). An input's weights sum to 1.
    """
    settings = TableOptions.from_keywords(**options)
    panel, tft = read_panel(table, settings), resolve_model(model, settings.precision, settings.device)
    if not tft.capabilities.has_variable_weights:
        raise ValueError(f"Only a tft has variable weights, and this model is a {tft.config.model_type}.")
    forecaster = Forecaster(tft, panel, settings)
    panel = panel.select(forecaster.validate_series(np.arange(len(panel)), panel.lengths, 0))
    channels, context = SeriesGroups(panel, tft.capabilities.variate_count), forecaster.context
    covariates, (values, offsets) = NativeCovariates(channels, tft.config), channels.arrays
    window, lengths = Window(context, tft.config.prediction_length), np.diff(offsets)
    random, batches = np.random.default_rng(0), []
    for groups in random.choice(len(lengths), (BATCH_COUNT, BATCH_SIZE), p=lengths / lengths.sum()):
        # Where a series is long enough, its windows have a full context and a full horizon.
        last_cutoffs = np.maximum(lengths[groups] - window.horizon, 1)
        cutoffs = random.integers(np.minimum(context, last_cutoffs), last_cutoffs + 1)
        past = window.extract(
            values.reshape(len(values), -1), offsets[groups] + cutoffs, *offsets[[groups, groups + 1]]
        )
        dynamic, static = covariates.get_values(groups, cutoffs[:, None] + np.arange(-context, window.horizon))
        inputs = [past[:, :context]]
        if any(covariates.counts):
            inputs += [dynamic[:, :context], dynamic[:, context:, : covariates.counts[0]], static]
        tensors = (torch.from_numpy(array).to(tft.device, get_widest_float_dtype(tft.device)) for array in inputs)
        batches.append([weights.flatten(0, -2).float().mean(0) for weights in tft.variable_weights(*tensors)])  # type: ignore[operator]
    rows = [
        (kind, name, weight)
        for (kind, names), *weights in zip(_list_variables(covariates).items(), *batches, strict=True)
        for name, weight in zip(names, torch.stack(weights).mean(0).tolist(), strict=True)
    ]
    return pd.DataFrame(rows, columns=["input", "variable", "weight"])


def _list_variables(covariates: NativeCovariates) -> dict[str, list[str]]:
    known_count, past_count, static_count = covariates.counts
    dynamic, static = ["(not given)"] * (known_count + past_count), ["(not given)"] * static_count
    dynamic[: len(covariates.calendar)] = (f"({part})" for part in covariates.calendar)
    for role, names in zip(ROLES, (dynamic, dynamic, static), strict=True):
        for column in covariates.columns[role]:
            names[column.model_index] = getattr(covariates.panel, role).names[column.table_index]
    future = dynamic[:known_count] or ["(position)"]
    return {"past": ["(target)", *future, *dynamic[known_count:]], "future": future, "static": static}
