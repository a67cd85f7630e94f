"""`hf-tsfm paths`: arguments and output of `hf_tsfm.sample_paths`."""

from typing import Annotated, Any

import typer

from ..arguments import Calibrate, File, Future, Horizon, Model, Output, Seed
from ..printing import write_result
from ..table_flags import add_table_flags


@add_table_flags
def run_command(
    file: File,
    horizon: Horizon = 24,
    num_samples: Annotated[int, typer.Option(help="The number of paths for each series.")] = 200,
    seed: Seed = 0,
    model: Model = None,
    future: Future = None,
    calibrate: Calibrate = False,
    output: Output = None,
    **options: Any,
) -> None:
    """Draw joint sample paths of the future of every series in a file."""
    from hf_tsfm.forecasting.aggregation.paths import sample_paths
    from hf_tsfm.forecasting.output import TABLE_SUFFIXES, validate_output_path

    validate_output_path(output, TABLE_SUFFIXES, inputs=[file, future])
    write_result(sample_paths(file, horizon, num_samples, seed, model, future, calibrate, **options), output)
