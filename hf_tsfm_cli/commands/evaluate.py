"""`hf-tsfm evaluate`: arguments and output of `hf_tsfm.evaluate`."""

import sys
from typing import Annotated

import typer

from ..arguments import DataRoot, Models, Output, split_at_commas
from ..printing import print_message, write_result


def run_command(
    model: Models = None,
    protocol: Annotated[str, typer.Option(help="zero-shot, long-horizon, ett, ett-test or exchange.")] = "zero-shot",
    data_root: DataRoot = None,
    sets: Annotated[
        list[str] | None, typer.Option(help="Sets such as ETTh1 or weather. Default: the protocol's.", metavar="A,B")
    ] = None,
    horizons: Annotated[
        list[str] | None, typer.Option("--horizons", "--horizon", help="Default: the protocol's.", metavar="N,N")
    ] = None,
    context_length: Annotated[int | None, typer.Option(help="The maximum history. Default: the protocol's.")] = None,
    split: Annotated[str, typer.Option(help="test, or validation for choosing among models.")] = "test",
    precision: Annotated[str | None, typer.Option(help="auto (default), fp32, bf16 or int8.")] = None,
    device: Annotated[str | None, typer.Option(help="auto (default), cpu, cuda or mps.")] = None,
    output: Output = None,
) -> None:
    """Score models on public benchmarks, beside both naive forecasts."""
    from hf_tsfm.evaluation.benchmarks.datasets import DATASETS, list_dataset_files
    from hf_tsfm.evaluation.benchmarks.runner import evaluate
    from hf_tsfm.forecasting.output import TABLE_SUFFIXES, validate_output_path

    files = [file for name in DATASETS for file in list_dataset_files(name, data_root)] if data_root else []
    validate_output_path(output, TABLE_SUFFIXES, inputs=files)
    steps = split_at_commas(horizons) or []
    if invalid := [text for text in steps if not text.strip().isdecimal()]:
        raise ValueError(f"horizons must be whole numbers of steps, not {invalid[0]!r}.")
    models, names = split_at_commas(model), split_at_commas(sets)
    result = evaluate(
        models, protocol, data_root, names, [*map(int, steps)] or None, context_length, split, precision, device
    )
    scores = result.scores
    if output is None and sys.stdout.isatty():
        for name, rows in list(scores.groupby("model", sort=False))[: len(models or [None])]:
            contexts = " or ".join(f"{context:,}" for context in sorted(set(rows["context"])))
            print_message(
                f"{name}, with a context of {contexts}, on {rows['split'].iloc[0]} rows, in standardised units:"
            )
            columns = ["set", "horizon", "windows", "mse", "mae", "vs_seasonal_naive", "vs_naive"]
            write_result(rows[columns], max_rows=len(rows))
    else:
        write_result(scores, output)
    print_message("\nOver all sets and horizons. Relative scores are divided by seasonal naive's MAE.")
    print_message(result.summary.round(4).to_string(index=False))
