"""`hf_tsfm.sample_paths`: joint samples of the future of every series in a table."""

from typing import Unpack

import numpy as np
import pandas as pd

from ...checkpoints import ModelSource
from ...data.tables import TableKeywords, TableOptions, read_panel
from ...data.tables.io.sources import TableSource
from ...models import validate_count
from ...utils.arguments import validate_booleans
from ..forecaster import Forecaster
from ..frames import build_step_frame
from ..limits import validate_horizon
from ..model_selection import resolve_table_model
from .copula import draw_paths, validate_path_size
from .dependence import iter_earlier_errors
from .marginals import predict_marginals


def sample_paths(
    table: TableSource,
    horizon: int = 24,
    num_samples: int = 200,
    seed: int = 0,
    model: ModelSource = None,
    future: TableSource | None = None,
    calibrate: bool = False,
    **options: Unpack[TableKeywords],
) -> pd.DataFrame:
    """Draw trajectories whose steps follow the model's quantiles, and are correlated as its earlier errors were.

    Args:
        table: A path, a pandas or polars frame, an Arrow table or a `datasets.Dataset`; long or wide.
        horizon: The number of steps in a path.
        num_samples: The number of paths for each series.
        seed: The random seed.
        model: A name, a path or a loaded model. The default is that of `forecast`.
        future: A table of the known covariates' values over the horizon.
        calibrate: Calibrate the quantiles first. A point model requires it.
        **options: Any of `TableOptions`.

    Returns:
        A row for each series, step and sample: `id`, `target`, `timestamp`, `sample` and `value`. The paths of series
        that end at the same time are joint, so they can be summed within a `sample`.
    """
    table_options = TableOptions.from_keywords(**options)
    validate_horizon(horizon)
    validate_booleans(calibrate=calibrate)
    validate_path_size(None, horizon, validate_count("num_samples", num_samples))
    validate_count("seed", seed, minimum=0)
    if table_options.quantile_levels and not calibrate:
        raise ValueError(
            f"quantile_levels={list(table_options.quantile_levels)} applies to paths only with calibrate."
        )
    panel = read_panel(table, table_options, future=future)
    validate_path_size(len(panel), horizon, num_samples)
    forecaster = Forecaster(resolve_table_model(model, panel, table_options), panel, table_options)
    if not calibrate and not forecaster.model.capabilities.quantile_levels:
        raise ValueError("This model has no quantiles to sample from. Pass calibrate=True to estimate them.")

    series = np.flatnonzero(forecaster.validate_series(np.arange(len(panel)), panel.lengths, horizon))
    cutoffs = panel.lengths[series]
    marginals = predict_marginals(forecaster, series, cutoffs, horizon, calibrate)
    paths = np.empty((len(series), horizon, num_samples))
    for index, errors in enumerate(iter_earlier_errors(forecaster, series, cutoffs, horizon)):
        paths[errors.pairs] = draw_paths(marginals, errors, num_samples, [seed, index])
    steps = np.broadcast_to((cutoffs[:, None] + np.arange(horizon))[..., None], paths.shape)
    samples = np.broadcast_to(np.arange(num_samples), paths.shape)
    return build_step_frame(panel, series[:, None, None], steps, {"sample": samples, "value": paths})
