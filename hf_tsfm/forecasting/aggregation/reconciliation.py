"""Reconcile forecasts of series and of their totals by weighted least squares."""

import numpy as np
from scipy import sparse


def reconcile_forecasts(matrix: sparse.csr_array, forecasts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the coherent forecasts of the series, (series, horizon), that are nearest to `forecasts`.

    This is MinT with the diagonal covariance `weights` (Wickramasuriya, Athanasopoulos and Hyndman, 2019), in its
    constraint form, whose one sparse system has a row for each total and none for the series.

    Args:
        matrix: (totals, series), with 1 where a series is part of a total.
        forecasts: (totals + series, horizon), the totals first.
        weights: (totals + series,). A forecast moves in proportion to its weight, and not at all at zero.
    """
    from scipy.sparse.linalg import splu

    total_forecasts, series_forecasts = np.split(forecasts, [matrix.shape[0]])
    total_weights, series_weights = np.split(weights, [matrix.shape[0]])
    gain = sparse.diags_array(series_weights) @ matrix.T
    system = matrix @ gain
    # The ridge keeps the system regular where totals are exact, or where two levels hold the same totals.
    diagonal = np.maximum(total_weights, 1e-9 * system.diagonal())
    system += sparse.diags_array(np.where(diagonal > 0, diagonal, 1))
    solver = splu(system.tocsc(), permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0)
    return series_forecasts + gain @ solver.solve(total_forecasts - matrix @ series_forecasts)
