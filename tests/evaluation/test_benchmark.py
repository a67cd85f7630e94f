import numpy as np
import pandas as pd
import pytest
from pytest import approx

import hf_tsfm
from hf_tsfm.data.fingerprint import add_fingerprint
from hf_tsfm.data.tables import TableOptions, read_panel
from hf_tsfm.evaluation import evaluate
from hf_tsfm.evaluation.benchmarks import runner as benchmark
from tests.tiny import tiny_model, wave

LAST_VALUE = {
    "ETTh1": [(1.2944, 0.7132), (1.3249, 0.7331), (1.3299, 0.7460), (1.3351, 0.7550)],
    "air": [(0.448, 0.461), (0.482, 0.484), (0.516, 0.505), (0.579, 0.538)],
    "stock": [(1.218, 0.688), (3.109, 1.109), (6.606, 1.659), (19.435, 2.926)],
    "wind": [(1.325, 0.852), (1.425, 0.904), (1.496, 0.937), (1.528, 0.957)],
    "household": [(1.335, 0.713), (1.363, 0.727), (1.376, 0.734), (1.359, 0.734)],
    "qps": [(0.153, 0.252), (0.393, 0.426), (0.826, 0.638), (1.555, 0.979)],
    "sales": [(2.279, 0.599), (2.280, 0.600), (2.283, 0.600), (2.298, 0.602)],
}
HORIZONS = [96, 192, 336, 720]
# Illness has 966 rows: 676 to train on, and the last 193 to test on.
VALUES = np.column_stack([100 + 10 * channel * wave(966, channel) for channel in range(1, 8)])


def write_illness(directory, values=VALUES):
    days = pd.date_range("2002-01-01", periods=len(values), freq="7D", name="date")
    pd.DataFrame(values, days).add_prefix("c").to_csv(directory / "national_illness.csv")
    return directory


def on_illness(model, directory, protocol="long-horizon", **options):
    return evaluate(model, protocol, directory, "illness", **{"horizons": 24, **options}).scores.iloc[0]


@pytest.mark.parametrize(
    "part", [slice(0, 1), pytest.param(slice(1, 4), marks=pytest.mark.slow)], ids=["96", "longer"]
)
@pytest.mark.parametrize("name", LAST_VALUE)
def test_last_value_scores_match_the_known_figures(data_root, name, part):
    scores = evaluate("naive", "long-horizon", data_root, name, HORIZONS[part]).scores.query("model == 'naive'")
    assert (
        list(map(tuple, scores[["mse", "mae"]].round(4 if name == "ETTh1" else 3).to_numpy()))
        == LAST_VALUE[name][part]
    )
    if name == "ETTh1":
        assert list(scores["windows"]) == [2785, 2689, 2545, 2161][part]


def test_the_ett_protocols_match_the_known_naive_figures(data_root):
    result = evaluate("naive", "ett", data_root)
    assert result.scores.groupby("model")["mae"].agg(lambda mae: list(mae.round(4))).to_dict() == {
        "naive": [0.2177, 0.2653, 0.4161, 0.4672, 0.1476, 0.1915, 0.3309, 0.3495],
        "seasonal-naive": [0.2389, 0.2893, 0.3112, 0.3785, 0.1917, 0.2158, 0.2618, 0.2863],
    }
    assert list(result.summary["mae"].round(4)) == [0.2982, 0.2717]
    assert list(evaluate("naive", "ett-test", data_root).summary["mae"].round(4)) == [0.2976, 0.2408]


def test_the_exchange_protocol_scores_fifty_origins_of_all_columns(data_root):
    values = pd.read_csv(data_root / "ltsf/exchange_rate.csv.gz", index_col=0).to_numpy()
    values = values / values[:5311].std(axis=0)
    errors = [values[t : t + 192] - values[t - 1] for t in 6071 + np.arange(50) * (1517 - 192) // 49]
    assert evaluate("naive", "exchange", data_root, horizons=192).scores["mae"][0] == approx(np.abs(errors).mean())


@pytest.mark.slow
def test_timesfm_scores_as_the_official_package_does_on_a_set_of_the_suite(data_root):
    scores = evaluate(data_root=data_root, sets="illness").scores
    assert scores["relative_mae"][0] == approx(0.297, abs=0.002)


def test_the_suite_scores_the_median_and_the_deciles_against_seasonal_naive(tmp_path):
    model, values = (
        tiny_model("timesfm", quantile_levels=[0.1, 0.5, 0.9]),
        (VALUES - VALUES[:676].mean(0)) / VALUES[:676].std(0),
    )
    origins, levels = 773 + np.arange(20) * (193 - 24) // 19, np.arange(1, 10) / 10
    forecast = model.forecast([values[t - 512 : t] for t in origins], 24, levels, non_negative="no")
    actual, seasonal = (np.stack([values[t - lag : t - lag + 24] for t in origins]) for lag in (0, 52))
    yardstick, misses = np.abs(actual - seasonal).mean(), actual[..., None] - forecast.quantiles
    row = on_illness(model, write_illness(tmp_path), "zero-shot", horizons=None)
    assert row["relative_mae"] == approx(np.abs(actual - forecast.point).mean() / yardstick, rel=1e-4)
    assert row["relative_crps"] == approx(
        2 * np.maximum(levels * misses, (levels - 1) * misses).mean() / yardstick, rel=1e-4
    )
    assert row["coverage"] == approx(((misses[..., 0] >= 0) & (misses[..., -1] <= 0)).mean(), abs=1e-3)
    assert row["vs_seasonal_naive"] == "better"
    assert on_illness("seasonal-naive", tmp_path, "zero-shot")["vs_naive"] == "worse"


def test_a_context_shorter_than_the_season_leaves_the_yardstick_alone(tmp_path):
    model = tiny_model("patchtst")
    whole, short = (on_illness(model, write_illness(tmp_path), "zero-shot", context_length=n) for n in (None, 8))
    assert short["context"] == 8 and short["mae"] / short["relative_mae"] == approx(
        whole["mae"] / whole["relative_mae"]
    )


@pytest.mark.parametrize("batch", [4, 11])
def test_every_window_is_scored_once_whatever_the_batch_size(tmp_path, monkeypatch, batch):
    """Eleven windows, and only the last reaches the large error."""
    values = np.vstack([VALUES[:-1], VALUES[-1] * 1_000])
    monkeypatch.setattr(benchmark, "BATCH_POINTS", batch * 183 * 7)
    row = on_illness("naive", write_illness(tmp_path, values), horizons=183)
    errors = np.stack([values[t : t + 183] - values[t - 1] for t in range(773, 784)]) / values[:676].std(axis=0)
    assert row["windows"] == 11 and row["mse"] == approx(np.square(errors).mean())


def test_scaling_reads_only_the_training_rows(tmp_path):
    model = tiny_model("patchtst", scaling="none")
    before = on_illness(model, write_illness(tmp_path), split="validation")
    after = on_illness(
        model, write_illness(tmp_path, np.vstack([VALUES[:773], VALUES[773:] * 1_000])), split="validation"
    )
    assert after["mse"] == before["mse"]


def test_one_forecast_scored_both_ways_says_which_way(tmp_path):
    standardised = on_illness("naive", write_illness(tmp_path))
    run = hf_tsfm.backtest(tmp_path / "national_illness.csv", 24, "naive", windows=170, step=1)
    by_channel = run.by_series.query("model == 'naive'")["mse"]
    assert standardised["mse"] == approx((by_channel / VALUES[:676].var(axis=0)).mean())
    assert set(run.scores["units"]) == {"original"}
    stated = {"units": "standardised", "split": "test", "first_row": 773, "stride": 1, "context": 1, "windows": 170}
    assert standardised[list(stated)].to_dict() == stated


def test_a_model_fitted_on_the_test_rows_is_refused(tmp_path):
    panel = read_panel(write_illness(tmp_path) / "national_illness.csv", TableOptions())
    fair, unfair = (tiny_model("cats", provenance=add_fingerprint(None, panel, np.full(7, end))) for end in (773, 774))
    assert on_illness(fair, tmp_path, "zero-shot")["windows"] == 20
    with pytest.raises(ValueError, match="fitted on the first 774 rows"):
        on_illness(unfair, tmp_path)


def test_without_data_root_a_set_is_downloaded(tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository = tmp_path / "datasets--thuml--Time-Series-Library"
    for directory in ("refs", f"snapshots/{'5eed' * 10}/illness"):
        (repository / directory).mkdir(parents=True)
    (repository / "refs/main").write_text("5eed" * 10)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert on_illness("naive", write_illness(repository / directory)).equals(on_illness("naive", None))
    with pytest.raises(ValueError, match=r"Could not download the weather set.*data_root"):
        evaluate("naive", sets="weather")
    with pytest.raises(ValueError, match=r"six-dataset study.*data_root"):
        evaluate("naive")


@pytest.mark.parametrize(
    ("values", "arguments", "message"),
    [
        (VALUES[:-1], {}, "965 rows of 7"),
        (np.where(np.arange(966)[:, None] == 5, np.nan, VALUES), {}, "lacks a value on line 7"),
        (VALUES, {"sets": "ETTh1"}, "no ETTh1.csv"),
        (VALUES, {"sets": "ilness"}, "Did you mean 'illness'"),
        (VALUES, {"protocol": "zeroshot"}, "Did you mean 'zero-shot'"),
        (VALUES, {"horizons": 194}, "193 test rows"),
        (VALUES, {"split": "train"}, "test or validation"),
        (VALUES, {"protocol": "ett"}, "column OT"),
    ],
)
def test_bad_files_and_requests_are_refused(tmp_path, values, arguments, message):
    with pytest.raises(ValueError, match=message):
        evaluate("naive", **{"data_root": write_illness(tmp_path, values), "sets": "illness", **arguments})
