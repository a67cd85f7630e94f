"""Pretrain the model of a directory in model_cards/, score it on the zero-shot suite, and write its card there."""

import argparse
import logging
import shutil
from pathlib import Path
from typing import Any

import pandas as pd
from safetensors.torch import load_file, save_file

import hf_tsfm
from hf_tsfm.checkpoints import DEFAULT_MODEL, NANO, NANO_DIRECTORY
from hf_tsfm.evaluation.model_resolution import NAIVE, SEASONAL_NAIVE
from hf_tsfm.hub.card_metadata import METADATA_FILE, CardMetadata, Scores
from hf_tsfm.hub.cards import write_card

NANO_RECIPE = Path(__file__).parents[1] / "configs/pretrain/nano.yaml"
REFERENCE_NAME = "TimesFM 2.5"
MODEL_NAME = "This model"
METRICS = ["relative_mae", "relative_crps", "coverage"]


def compute_suite_scores(model: hf_tsfm.TsfmPreTrainedModel, data_root: str, references: dict[str, str]) -> Scores:
    """Score `model`, the named `references` and both naive baselines on the zero-shot suite."""
    result = hf_tsfm.evaluate({MODEL_NAME: model, **references}, "zero-shot", data_root)
    model_scores = result.scores[result.scores["model"] == MODEL_NAME].set_index("set")
    summary = result.summary.set_index("model").rename({SEASONAL_NAIVE: "Seasonal naive", NAIVE: "Last value"})
    protocol = (
        f"{len(model_scores)} public sets, with every channel standardized and forecast as its own series, from "
        f"{model_scores['windows'].max()} evenly spaced origins in the test rows. The context is "
        f"{model_scores['context'].max()} and the horizon 96, or 24 for illness. Relative scores are geometric means "
        "over the sets."
    )
    metrics = [metric for metric in METRICS if model_scores[metric].notna().all()]
    reference_errors = result.scores.pivot(index="set", columns="model", values="relative_mae")[list(references)]
    rows: Any = summary[metrics].to_dict("index")
    by_set: Any = model_scores[metrics].join(reference_errors.add_prefix("Relative MAE of ")).to_dict("index")
    return Scores(title="Zero-shot suite", split="test", protocol=protocol, rows=rows, by_set=by_set)


def build_nano_remarks(suite: Scores) -> list[str]:
    rows = suite.by_set.items()
    behind_reference = [name for name, row in rows if row["relative_mae"] > row[f"Relative MAE of {REFERENCE_NAME}"]]
    behind_baseline = [name for name, row in rows if row["relative_mae"] > 1]
    return [
        "This is nano, which ships in the hf_tsfm package: pass nano as the model to any of its functions or "
        "commands. To get the directory that the code below loads, call save_pretrained on it. Its recipe is "
        "configs/pretrain/nano.yaml.",
        f"Its MAE is worse than {REFERENCE_NAME}'s on {', '.join(behind_reference) or 'no set'}, and worse than "
        f"seasonal naive's on {', '.join(behind_baseline) or 'none'}. Several of its sources, such as M4's, are test "
        "sets of GIFT-Eval, so it is not zero-shot on that benchmark.",
        "Its real series come from forecastingdata.org and archive.ics.uci.edu, under "
        "creativecommons.org/licenses/by/4.0, and from github.com/numenta/NAB, under the MIT license.",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="For nano, this also replaces the package's weights.")
    parser.add_argument("card", type=Path, help="model_cards/nano, or a directory with a recipe.yaml")
    parser.add_argument("--corpus", type=Path, required=True, help="the corpus, with its index.csv")
    parser.add_argument("--test_sets", required=True, help="the directory of the suite's files")
    parser.add_argument("--output_dir", type=Path, required=True, help="the run directory, which gets the weights")
    parser.add_argument("--skip_training", action="store_true", help="score the finished run in --output_dir")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hf_tsfm").setLevel(logging.INFO)

    is_nano, run_directory = arguments.card.name == NANO, arguments.output_dir
    if not arguments.skip_training:
        recipe = NANO_RECIPE if is_nano else arguments.card / "recipe.yaml"
        hf_tsfm.pretrain(recipe, output_dir=run_directory, data_root=arguments.corpus)
    if is_nano:
        # The package ships float16 weights, so those are the ones to score.
        weights = {name: tensor.half() for name, tensor in load_file(run_directory / "model.safetensors").items()}
        save_file(weights, run_directory / "model.safetensors", {"format": "pt"})
    model = hf_tsfm.load(run_directory, "fp32")
    metadata = CardMetadata.parse((run_directory / METADATA_FILE).read_bytes())
    index = pd.read_csv(arguments.corpus / "index.csv")
    metadata.credits = {str(row.subset): f"{row.publisher}; license: {row.licence}" for row in index.itertuples()}
    references = {REFERENCE_NAME: DEFAULT_MODEL} if is_nano else {}
    metadata.scores = [compute_suite_scores(model, arguments.test_sets, references), metadata.scores[-1]]
    metadata.remarks = build_nano_remarks(metadata.scores[0]) if is_nano else None
    metadata.command = (
        f"python scripts/model_card.py model_cards/{arguments.card.name} "
        "--corpus CORPUS --test_sets TEST_SETS --output_dir run"
    )
    for directory in (run_directory, arguments.card):
        write_card(directory, model, metadata)
    if is_nano:
        for name in ("config.json", "model.safetensors", METADATA_FILE):
            shutil.copyfile(run_directory / name, NANO_DIRECTORY / name)


if __name__ == "__main__":
    main()
