"""`hf-tsfm explain`: arguments and output of `hf_tsfm.explain_forecast`."""

from typing import Any

from ..arguments import File, Future, Horizon, Model, Output, Plot
from ..printing import write_result
from ..table_flags import add_table_flags


@add_table_flags
def run_command(
    file: File,
    horizon: Horizon = 24,
    model: Model = None,
    future: Future = None,
    output: Output = None,
    plot: Plot = None,
    **options: Any,
) -> None:
    """Estimate the effect of each known covariate on each forecast step."""
    from hf_tsfm.forecasting.covariates.explanation import explain_forecast

    table = explain_forecast(file, horizon, model=model, future=future, plot=plot, output=output, **options)
    if output is None:
        write_result(table)
