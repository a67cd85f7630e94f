"""`fit` from scratch."""

import json

import numpy as np
import pandas as pd
import pytest
from transformers import AutoModel, pipeline

import hf_tsfm
from hf_tsfm.models import ARCHITECTURES
from hf_tsfm.training.fit.series import split_series
from tests.tiny import SIZES, wave
from tests.training.runs import read_log_values
from tests.training.tables import QUICK, have_equal_weights, record, shops

pytestmark = pytest.mark.filterwarnings("ignore:.*(loses to seasonal naive|did not beat)")


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fit")
    table = shops(300, 200, names=["secret_north", "secret_south"]).rename(columns={"sales": "secret_sales"})
    table.to_csv(directory / "secret_file.csv", index=False)
    model = hf_tsfm.fit(directory / "secret_file.csv", 12, output_dir=directory / "run", max_steps=60, batch_size=32)
    return model, directory / "run", table


def test_a_fit_beats_seasonal_naive_on_rows_that_come_later(fitted):
    model, _, _ = fitted
    scores = record(model)["validation"]
    assert scores["after"]["mase"] < 0.5 * min(scores["before"]["mase"], scores["seasonal_naive"]["mase"])
    run = hf_tsfm.backtest(shops(300, 300, seed=5), 12, model)
    model_mase, baseline_mase = run.scores["mase"]
    assert run.scores["model"][1] == "seasonal-naive"
    assert model_mase < 0.5 * baseline_mase
    assert 0.4 < run.scores["coverage"][0] < 0.98


def test_the_result_opens_everywhere_and_scales_from_each_history(fitted):
    model, directory, _ = fitted
    table, larger = shops(90, 50, seed=7, names="xy"), shops(90, 50, seed=7, level=1000.0, names="pq")
    expected = hf_tsfm.forecast(table, 12, model)
    assert list(expected.columns[-3:]) == ["q0.1", "q0.5", "q0.9"]
    for actual in (
        hf_tsfm.forecast(larger, 12, AutoModel.from_pretrained(directory)),
        hf_tsfm.forecast(larger, 12, hf_tsfm.load(directory)),
        pipeline("time-series-forecasting", model=str(directory))(larger, horizon=12),
    ):
        np.testing.assert_allclose(actual.iloc[:, -4:], 100 * expected.iloc[:, -4:], rtol=1e-5)


def test_backtests_refuse_the_fitted_rows_validation_rows_included(fitted):
    _, directory, table = fitted
    with pytest.raises(ValueError, match="first safe cutoff is 2024-12-31"):
        hf_tsfm.backtest(table, 1, directory, windows=1)


def test_nothing_saved_names_the_file_its_columns_or_its_ids(fitted):
    _, directory, _ = fitted
    files = [file for file in directory.rglob("*") if file.is_file()]
    assert {"config.json", "run.json", "trainer_state.json"} <= {file.name for file in files}
    for file in files:
        assert b"secret" not in file.read_bytes(), file
        assert str(directory.parent).encode() not in file.read_bytes(), file


def test_the_model_returned_is_the_one_that_validated_best(tmp_path):
    # A long fit overfits the noise.
    noise = pd.DataFrame({"y": wave(70) + np.random.default_rng(3).normal(size=70) / 2})
    model = hf_tsfm.fit(noise, 10, output_dir=tmp_path, max_steps=60, batch_size=16, learning_rate=0.02)
    log = json.loads((tmp_path / "trainer_state.json").read_text())["log_history"]
    scores = {entry["step"]: entry["eval_crps"] for entry in log if "eval_crps" in entry}
    assert 0 < record(model)["steps"] == min(scores, key=scores.get) < 60
    # The one validation window is the last ten rows.
    history, actual = np.split(noise["y"].to_numpy(), [60])
    mase = np.abs(model.forecast([history], 10).point - actual).mean() / np.abs(np.diff(history)).mean()
    assert record(model)["validation"]["after"]["mase"] == pytest.approx(mase)
    naive = np.abs(history[-1] - actual).mean() / np.abs(np.diff(history)).mean()
    assert record(model)["validation"]["seasonal_naive"]["mase"] == pytest.approx(naive)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("seed", [1, 3])
def test_a_short_fit_on_noise_has_calibrated_intervals(architecture, seed):
    noise = 50 + np.random.default_rng(seed).normal(size=(41, 120))
    # N-HiTS starts from the last value, and must first learn that the mean is better.
    steps = 150 if architecture == "nhits" else 12
    model = hf_tsfm.fit(pd.DataFrame({"y": noise[0]}), 12, architecture, max_steps=steps, batch_size=16)
    quantiles, actual = model.forecast(noise[1:, :-12], 12, [0.1, 0.9]).quantiles, noise[1:, -12:]
    assert 0.7 < np.mean((quantiles[..., 0] < actual) & (actual < quantiles[..., 1])) < 0.9


@pytest.mark.parametrize("refit", [False, True])
def test_only_refit_trains_on_the_validation_rows(refit):
    table = shops(100)
    changed = table.assign(sales=table["sales"] + 0.1 * (table.index >= 90))
    first, second = (hf_tsfm.fit(each, 10, max_steps=12, refit=refit) for each in (table, changed))
    assert record(first)["steps"] == record(second)["steps"] == 12
    assert record(first)["refit_steps"] == 3 * refit
    assert have_equal_weights(first, second) != refit


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_trains_on_ragged_short_and_gappy_series(architecture):
    table = shops(200, 40, 9, 1)
    table.loc[[7, *range(100, 150), 195, 239], "sales"] = np.nan
    # CATS and TFT need more steps to validate better than their initial weights.
    max_steps = 100 if architecture in ("cats", "tft") else 30
    model = hf_tsfm.fit(table, 7, architecture, max_steps=max_steps, batch_size=16)
    assert isinstance(model, ARCHITECTURES[architecture])
    assert record(model)["steps"] > 0
    forecast = hf_tsfm.forecast(table, 7, model)
    assert len(forecast) == 4 * 7
    assert np.isfinite(forecast.iloc[:, -4:]).all(axis=None)


def test_a_series_that_repeats_exactly_can_be_validated():
    model = hf_tsfm.fit(shops(100).assign(sales=np.arange(100) % 7), 7, **QUICK)
    scores = record(model)["validation"]
    assert scores["seasonal_naive"]["mase"] == 0 < scores["after"]["mase"] < 10


def test_with_covariates_the_model_learns_the_regression_residual_and_requires_them():
    table = shops(300).assign(promotion=np.random.default_rng(0).integers(2, size=300))
    table["sales"] += 30 * table["promotion"]
    model = hf_tsfm.fit(table[:250], 10, max_steps=40, batch_size=32, covariates="promotion")
    assert record(model)["validation"]["after"]["mase"] < 0.2 * record(model)["validation"]["seasonal_naive"]["mase"]
    forecast = hf_tsfm.forecast(table[:250], 10, model, future=table[250:260].drop(columns="sales"))
    assert np.abs(forecast["forecast"] - table["sales"][250:260].to_numpy()).mean() < 1.2
    with pytest.raises(ValueError, match=r"fitted with covariates.*promotion"):
        hf_tsfm.forecast(table[:250].drop(columns="promotion"), 10, model)


def test_requested_levels_are_trained():
    model = hf_tsfm.fit(shops(100), 5, "timesfm", quantile_levels=[0.99], **QUICK)
    assert {0.01, 0.1, 0.5, 0.9, 0.99} <= set(model.config.quantile_levels)
    assert hf_tsfm.fit(shops(100), 5, quantile_levels=[], **QUICK).config.quantile_levels is None


def test_a_config_sets_the_sizes_and_may_join_channels():
    config = hf_tsfm.TsfmCATSConfig(**SIZES, context_length=16, patch_length=8, num_input_channels=2)
    table = pd.DataFrame({"left": wave(120), "right": wave(120, 1), "price": wave(120, 2)})
    model = hf_tsfm.fit(table, 6, config, max_steps=10, covariates="price")
    assert (model.config.hidden_size, model.config.prediction_length, record(model)["steps"]) == (64, 6, 10)
    assert config.provenance is None


def test_losing_to_seasonal_naive_gives_a_warning():
    with pytest.warns(UserWarning, match="loses to seasonal naive"):
        hf_tsfm.fit(shops(100), 12, season_length=12, **QUICK)


@pytest.mark.filterwarnings("ignore:.*end long before")
def test_no_series_trains_on_dates_on_which_another_is_validated(tmp_path):
    table = shops(300, 300, 300)
    table.loc[table["shop"] != "c", "date"] -= pd.Timedelta(days=25)
    # The validation rows of a and b span at least the last horizon of 12 days before they end.
    is_later = (table["shop"] == "c") & (table["date"] > table["date"].max() - pd.Timedelta(days=25 + 12))
    for name, sales in {"first": table["sales"], "second": table["sales"] + 5 * is_later}.items():
        hf_tsfm.fit(table.assign(sales=sales), 12, "dlinear", tmp_path / name, max_steps=9)
    assert read_log_values(tmp_path / "first", "loss") == read_log_values(tmp_path / "second", "loss")
    assert read_log_values(tmp_path / "first", "eval_mase") != read_log_values(tmp_path / "second", "eval_mase")


@pytest.mark.parametrize("seed", range(40))
def test_all_training_rows_precede_all_validation_rows(seed):
    generator = np.random.default_rng(seed)
    count, horizon, stride = generator.integers(1, [9, 20, 4])
    starts, lengths = generator.integers(0, [[400], [300]], size=(2, count))
    lengths[0] += 2 * horizon + 8
    training_lengths, validation_starts = split_series(starts, stride, lengths, horizon)
    is_validated = validation_starts < lengths
    assert (lengths - validation_starts)[is_validated].min() >= horizon
    last_training_time = (starts + (training_lengths - 1) * stride)[training_lengths > 0].max()
    assert last_training_time < (starts + validation_starts * stride)[is_validated].min()
    assert training_lengths.sum() >= (lengths - np.maximum(lengths // 10, horizon))[lengths >= horizon + 8].sum()


@pytest.mark.parametrize(
    ("table", "arguments", "message"),
    [
        (shops(55, 20), {"horizon": 24}, "at least 56 values .* longest has 55. Choose a horizon of at most 23"),
        (shops(100).assign(sales=3.0), {}, "nothing to learn"),
        (shops(100), {"horizon": 0}, "horizon must be"),
        (shops(100), {"time_limit": -1}, "time_limit must be greater than 0, not -1"),
        (shops(100), {"time_limit": float("nan")}, "time_limit must be a finite number"),
        (shops(100), {"seed": True}, "seed must be a valid integer"),
        (shops(100), {"context_length": 10**7}, "context_length must be at most 32,768"),
        (shops(100), {"context_length": 30_000, "batch_size": 60_000}, "batch_size=60,000 .* maximum"),
        (shops(21_000), {"context_length": 30_000, "horizon": 10_000, "model": "dlinear"}, "parameters, and the max"),
        (shops(100), {"max_steps": 0}, "max_steps must be"),
        (shops(100), {"lora": True}, "lora fine-tunes a trained model"),
        (shops(100), {"lora": True, "head_only": True}, "Choose one"),
        (shops(100), {"model": "naive"}, "nothing to train"),
        (shops(100), {"model": "pachtst"}, "no model 'pachtst'.* patchtst"),
        (shops(100).assign(heat=wave(100)), {"past_covariates": "heat"}, "cannot use past_covariates"),
        (shops(100).assign(size=3), {"static_covariates": "size"}, r"tsfm_patchtst\) cannot use static_covariates"),
        (shops(100), {"epochs": 3}, "no option 'epochs'"),
    ],
)
def test_bad_input_is_refused_before_the_directory_is_made(table, arguments, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        hf_tsfm.fit(table, **{"horizon": 7, "output_dir": tmp_path / "run", **arguments})
    assert not (tmp_path / "run").exists()


def test_the_least_data_that_the_message_names_is_enough():
    assert record(hf_tsfm.fit(shops(56), 24, **QUICK))["validation"]["windows"] == 1
