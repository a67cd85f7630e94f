import io
import json
import re
import shlex
import shutil
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from pytest import approx

import hf_tsfm
from hf_tsfm.data.windows import Window
from hf_tsfm.evaluation import evaluate
from hf_tsfm.evaluation.benchmarks.datasets import DATASETS
from hf_tsfm.experiments.batches import ShuffledWindows
from hf_tsfm.experiments.grid import Grid, load_grids
from hf_tsfm.experiments.results import ResultsFile
from hf_tsfm.training.pretrain.recipe import build_model_config
from hf_tsfm.training.trainer import TsfmTrainer
from hf_tsfm_cli.app import main
from tests.evaluation.test_benchmark import VALUES, write_illness
from tests.training.ranks import run_ranks
from tests.training.runs import read_log_values, read_weights, write_recipe_arguments

ROOT = Path(__file__).parents[2]
RECIPES = ROOT / "configs" / "supervised"
# Illness has 676 training rows, so 653 windows and 5 steps an epoch. Its last 193 rows make 186 test windows.
LINEAR = {"architecture": "dlinear", "scaling": "none", "loss_units": "input", "moving_average": 5}
RECIPE = {
    "sets": ["illness"],
    "horizons": [8],
    "models": {"Linear": {"model": LINEAR}},
    "settings": {
        "context_length": 16,
        "epochs": 4,
        "batch_size": 128,
        "learning_rate": 0.005,
        "rate_shares": [0.04, 1],
        "rate_decay": 0.5,
        "beta1": 0.95,
        "drop_last": True,
    },
}
STANDARDISED = (VALUES - VALUES[:676].mean(0)) / VALUES[:676].std(0)


def collapse_spaces(text):
    return re.sub(" +", " ", text)


def reproduce(directory, *flags, recipe=RECIPE, values=VALUES, status=0):
    """Return the report, or the error message."""
    (write_illness(directory, values) / "paper.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    arguments = [directory / "paper.yaml", "--output_dir", directory / "out", "--data_root", directory, *flags]
    out, notes = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(notes), pytest.raises(SystemExit) as exit_info:
        main(["reproduce", *map(str, arguments)])
    assert exit_info.value.code == status, notes.getvalue()
    return notes.getvalue() if status else collapse_spaces(out.getvalue())


def read_results(directory):
    return pd.read_csv(directory / "out" / "results.csv")


def get_run_path(directory):
    (path,) = directory.glob("out/paper/Linear/*")
    return path


def slice_windows(first, stop):
    """Return the contexts and targets of the windows whose targets lie in these rows."""
    return np.split(np.stack([STANDARDISED[row - 16 : row + 8] for row in range(first, stop - 7)]), [16], axis=1)


@pytest.fixture(scope="module")
def without_plots():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hf_tsfm.experiments.experiment_run.draw_samples", lambda *_: None)
        patch.setattr("hf_tsfm.experiments.report.draw_scores", lambda *_: None)
        yield


@pytest.fixture(scope="module")
def finished(tmp_path_factory, without_plots):
    reproduce(directory := tmp_path_factory.mktemp("finished"))
    return directory


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


@pytest.mark.parametrize("one_cycle", [False, True])
def test_training_is_the_papers_loop_of_plain_adam(finished, tmp_path, one_cycle):
    if one_cycle:
        reproduce(finished := tmp_path, "--one_cycle_peak", 0.4)
    torch.manual_seed(2021)
    model = hf_tsfm.TsfmDLinearForPrediction(hf_tsfm.load(get_run_path(finished)).config)
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.95, 0.999))
    cycle = one_cycle and torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, 20, pct_start=0.4)
    batches = ShuffledWindows(STANDARDISED[:676], Window(16, 8), 128, seed=2021)
    for step in range(20):
        if not cycle:
            optimizer.param_groups[0]["lr"] = [0.0002, 0.005, 0.0025, 0.00125][step // 5]
        past, future = map(torch.tensor, batches(step).values())
        (model(past).point - future).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if cycle:
            cycle.step()
    assert read_results(finished)["best_epoch"].item() == 4
    torch.testing.assert_close(read_weights(get_run_path(finished)), dict(model.state_dict()), atol=1e-4, rtol=0)


def test_scores_cover_every_window_and_then_the_whole_batches(finished):
    model, row = hf_tsfm.load(get_run_path(finished)), read_results(finished).iloc[0]
    validation, test = (
        model(torch.tensor(past)).point.detach().numpy() - future
        for past, future in (slice_windows(676, 773), slice_windows(773, 966))
    )
    assert row["windows"] == len(test) == 186
    assert row["validation_mse"] == approx(np.square(validation).mean(), rel=1e-4)
    assert [row["mse"], row["mae"]] == approx([np.square(test).mean(), np.abs(test).mean()], rel=1e-4)
    kept = test[:128]
    assert [row["mse_dropped"], row["mae_dropped"]] == approx([np.square(kept).mean(), np.abs(kept).mean()], rel=1e-4)
    assert not row["converged"]


def test_the_model_records_that_it_saw_the_validation_rows(finished):
    with pytest.raises(ValueError, match="fitted on the first 773 rows"):
        evaluate(get_run_path(finished), "long-horizon", finished, "illness", 8, split="validation")


def test_test_rows_do_not_reach_the_weights(finished, tmp_path):
    reproduce(tmp_path, values=np.concatenate([VALUES[:773], -1000 * VALUES[773:]]))
    torch.testing.assert_close(
        read_weights(get_run_path(tmp_path)), read_weights(get_run_path(finished)), atol=0, rtol=0
    )


def test_a_run_stops_when_validation_worsens_and_keeps_its_best_epoch(finished, tmp_path):
    reproduce(tmp_path, "--rate_shares", "[1, 1, 500]", "--epochs", 9, "--patience", 2)
    row, model = read_results(tmp_path).iloc[0], hf_tsfm.load(get_run_path(tmp_path))
    assert (row["best_epoch"], row["epochs"], row["converged"], model.config.provenance["steps"]) == (2, 4, True, 10)


def test_an_epoch_takes_each_training_window_once_however_it_is_split():
    rows = np.arange(50.0)[:, None]
    whole = ShuffledWindows(rows, Window(4, 3), 8, seed=0)
    split = ShuffledWindows(rows, Window(4, 3), 8, seed=0, ranks=2, accumulation=2)
    starts = [whole(step)["past_values"][:, 0, 0].tolist() for step in range(50)]
    assert len(set(np.ravel(starts[:5]))) == 40 and starts[:5] != starts[5:10]
    assert set(np.ravel(starts)) == set(range(44))
    parts = [split(number, rank)["future_values"][:, 0, 0] - 4 for number in (14, 15) for rank in (0, 1)]
    assert np.concatenate(parts).tolist() == starts[7]


def test_an_interrupted_experiment_resumes_and_a_finished_one_is_kept(finished, tmp_path, monkeypatch):
    steps, step = [], TsfmTrainer.training_step

    def stop_once(trainer, *arguments):
        steps.append(trainer.state.global_step)
        if len(steps) == 13:
            raise OSError("The power failed.")
        return step(trainer, *arguments)

    monkeypatch.setattr(TsfmTrainer, "training_step", stop_once)
    assert "power" in reproduce(tmp_path, status=2)
    reproduce(tmp_path)
    assert read_log_values(get_run_path(tmp_path), "learning_rate") == read_log_values(
        get_run_path(finished), "learning_rate"
    )
    torch.testing.assert_close(
        read_weights(get_run_path(tmp_path)), read_weights(get_run_path(finished)), atol=0, rtol=0
    )
    shutil.rmtree(tmp_path / "out" / "paper")
    reproduce(tmp_path, "--epochs", 4, "--save_epochs", 3)
    assert steps == [*range(13), *range(10, 20)] and len(read_results(tmp_path)) == 1


def test_other_settings_add_a_result_and_replace_none(copy):
    before = read_results(copy)
    report = reproduce(copy, "--epochs", 1, "--model.moving-average", 3)
    assert "| Linear | illness" in report and "| Linear --epochs 1 --model.moving_average 3 | illness" in report
    pd.testing.assert_frame_equal(read_results(copy).iloc[:1], before, check_dtype=False)
    edited = RECIPE | {"settings": RECIPE["settings"] | {"epochs": 2}}
    assert "| Linear" not in reproduce(copy, "--report_only", recipe=edited)
    assert len(read_results(copy)) == len(list(copy.glob("out/paper/Linear/*/model.safetensors"))) == 2


def test_the_report_compares_the_same_windows_and_lists_remaining_runs(copy):
    row = read_results(copy).iloc[0]
    published = row["mse_dropped"] / 1.25, row["mae_dropped"] * 2
    (copy / "figures.csv").write_text("model,set,horizon,mse,mae\nLinear,illness,8,{},{}\n".format(*published))
    models = RECIPE["models"] | {"Last value": {"checkpoint": "naive"}}
    recipe = RECIPE | {"published": "figures.csv", "ranks": True, "horizons": [8, 12], "models": models}
    report = reproduce(copy, "--report_only", recipe=recipe)
    assert "| +25.0% / -50.0% | 4 of 4 | not converged |" in report
    linear, naive = (shlex.split(line)[3:] for line in report.splitlines() if line.startswith("hf-tsfm "))
    assert linear == ["--models", "Linear", "--sets", "illness", "--horizons", "12"]
    report = reproduce(copy, *naive, "--epochs", 2, recipe=recipe)
    past, future = slice_windows(773, 966)
    assert f"| Last value | illness | 8 | {np.square(future - past[:, -1:]).mean():.3f} /" in report
    assert "over 1 pair" in report and "| Linear | 1.00 | 1.00 |\n| Last value | 2.00 | 2.00 |" in report
    assert collapse_spaces((copy / "out" / "paper" / "report.md").read_text()) == report
    # A run with changes is no further competitor.
    report = reproduce(copy, "--models", "Linear", "--horizons", 8, "--epochs", 1, recipe=recipe)
    assert "| Linear --epochs 1 | illness | 8 |" in report and "| Linear | 1.00 | 1.00 |\n| Last value | 2" in report


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--models Liner", "Did you mean 'Linear'"),
        ("--sets ETTh1", "ETTh1 is not among the recipe's sets"),
        ("--horizons 9", "They are 8"),
        ("--seeds one", "seeds cannot be 'one'"),
        ("--epoch 3", "Did you mean 'epochs'"),
        ("--model.moving_averag 3", "Did you mean 'moving_average'"),
        ("--model.context_length 3", "Remove model.context_length"),
        ("--context_length 600", "69 training windows"),
        ("--results {}/national_illness.csv", "not a file of results"),
    ],
)
def test_bad_input_is_refused_before_any_training(tmp_path, flags, message):
    assert message in reproduce(tmp_path, *flags.format(tmp_path).split(), status=2)
    assert not list(tmp_path.glob("out/*"))


def get_settings(recipe, *key):
    return next(c.settings for c in Grid(RECIPES / recipe).iter_experiments() if (c.model, c.set, c.horizon) == key)


@pytest.mark.parametrize(
    ("key", "rates"),
    [
        (("dlinear.yaml", "DLinear", "ETTm2", 336), {1: 1e-2, 2: 1e-2, 3: 5e-3, 10: 1e-2 / 256}),
        (("patchtst.yaml", "PatchTST/42", "ETTh1", 96), {1: 4e-6, 2: 1e-4, 4: 1e-4, 6: 8.1e-5}),
        (("patchtst.yaml", "PatchTST/42", "illness", 24), {1: 1e-4, 2: 2.5e-3, 100: 2.5e-3}),
        (("cats.yaml", "CATS/96", "ETTm1", 96), {2: 4e-5, 3: 5e-4, 6: 2.5e-4, 11: 3.125e-5, 30: 3.125e-5}),
        (("cats.yaml", "CATS/96", "ETTh2", 96), {1: 4e-5, 2: 1e-3, 4: 2.5e-4}),
    ],
)
def test_recipes_have_the_effective_learning_rates_of_the_authors_code(key, rates):
    settings = get_settings(*key)
    assert {epoch: settings.learning_rate * settings.get_lr_multiplier(epoch - 1) for epoch in rates} == approx(rates)


def build_config(settings, data, horizon):
    shape = {"context_length": settings.context_length, "prediction_length": horizon}
    return build_model_config({"num_input_channels": DATASETS[data].channels} | settings.model | shape)


@pytest.mark.parametrize(
    ("key", "parameters"),
    [
        (("dlinear.yaml", "DLinear", "ETTh1", 96), 2 * 96 * 337),
        (("patchtst.yaml", "PatchTST/42", "ETTh2", 96), 81_728),
        (("patchtst.yaml", "PatchTST/42", "weather", 96), 921_184),
        (("patchtst.yaml", "PatchTST/42", "illness", 24), 33_400),
        (("cats.yaml", "CATS/96", "ETTh1", 720), 1_415_392),
        (("cats.yaml", "CATS/96", "ETTm2", 96), 1_398_648),
        (("cats.yaml", "CATS/512", "ETTm1", 96), 358_072),
    ],
)
def test_recipes_have_the_authors_numbers_of_parameters(key, parameters):
    config = build_config(get_settings(*key), *key[2:])
    assert hf_tsfm.models.ARCHITECTURES[config.model_type[5:]](config).num_parameters() == parameters


def test_every_experiment_has_a_valid_config_and_every_committed_result_an_experiment():
    experiments = [experiment for grid in load_grids(RECIPES) for experiment in grid.iter_experiments()]
    for each in {json.dumps([c.settings.model, c.settings.context_length]): c for c in experiments}.values():
        if not each.settings.checkpoint:
            config, fields = build_config(each.settings, each.set, each.horizon), dict(each.settings.model)
            assert config.model_type == f"tsfm_{fields.pop('architecture')}"
            assert (config.context_length, config.prediction_length) == (each.settings.context_length, each.horizon)
            assert json.loads(json.dumps({name: getattr(config, name) for name in fields})) == fields
    key = ["recipe", "model", "set", "horizon", "digest"]
    rows = ResultsFile(ROOT / "benchmarks" / "reproduced.csv").read_rows()[key]
    assert {*rows.itertuples(index=False, name=None)} <= {tuple(getattr(c, name) for name in key) for c in experiments}


@pytest.mark.slow
def test_two_processes_train_each_experiment_as_one_does_and_draw_the_plots(finished, tmp_path):
    options = ["--data_root", str(finished), "--seeds", "1,2021"]
    run_ranks(2, main, ["reproduce", *write_recipe_arguments(RECIPE, tmp_path / "out"), *options])
    rows = read_results(tmp_path)
    assert rows["hardware"].str.startswith("2 x").all() and rows["mse"][0] != rows["mse"][1]
    assert rows["mse"][1] == approx(read_results(finished)["mse"].item(), rel=1e-4)
    plots = sorted(file.stem for file in tmp_path.rglob("*.png"))
    assert plots == ["forecasts", "forecasts", "loss", "loss", "mae", "mse"]
