"""The effects that `explain_forecast` gives and draws."""

import numpy as np
import pandas as pd
import pytest

import hf_tsfm
from tests.tiny import tiny_model

HORIZON = 10
LIFTS = {"none": 0, "flyer": 8, "television": 25}


@pytest.fixture
def tables():
    """Return the history and the future of two shops. The second shop's effects are twice the first's."""
    random, days = np.random.default_rng(0), pd.date_range("2022-01-03", "2024-07-08")
    table = pd.MultiIndex.from_product([["1", "2"], days], names=["shop", "date"]).to_frame(index=False)
    table["price"] = random.choice([8.0, 10, 10, 12], len(table))
    table["offer"] = random.choice(list(LIFTS), len(table), p=[0.5, 0.25, 0.25])
    effect = (
        -3 * (table["price"] - 10) + table["offer"].map(LIFTS) - 40 * (table["date"].dt.strftime("%m%d") == "0704")
    )
    table["y"] = 200 + table["shop"].astype(int) * effect + random.normal(0, 0.05, len(table))
    is_future = table["date"] >= days[-HORIZON]
    return table[~is_future], table[is_future].drop(columns="y")


def test_effects_are_the_true_ones_against_the_median_the_mode_and_no_holiday(tables, tmp_path):
    history, future = tables
    files = {"plot": tmp_path / "effects.svg", "output": tmp_path / "effects.parquet"}
    result = hf_tsfm.explain_forecast(history, HORIZON, "naive", future, holidays="US", id_column="shop", **files)
    assert list(result) == ["id", "target", "timestamp", "covariate", "effect"]
    effects = result.pivot(index=["id", "timestamp"], columns="covariate", values="effect")
    expected = {
        "price": -3 * (future["price"] - 10),
        "offer": future["offer"].map(LIFTS),
        "(holidays)": -40 * (future["date"] == "2024-07-04"),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(effects[name], future["shop"].astype(int) * values, atol=0.2)
    assert all(name in files["plot"].read_text() for name in expected)
    pd.testing.assert_frame_equal(pd.read_parquet(files["output"]), result, check_dtype=False)


def test_an_in_context_effect_is_the_difference_between_two_forecasts(tables):
    (history, future), model = tables, tiny_model("timesfmx")
    history, future = (
        history.drop(columns="offer").assign(visits=np.arange(len(history)) % 5),
        future.drop(columns="offer"),
    )
    options = {"id_column": "shop", "target": "y", "past_covariates": "visits"}

    def get_forecast(history, future):
        return hf_tsfm.forecast(history, HORIZON, model, future, **options)["forecast"].to_numpy()

    effects = hf_tsfm.explain_forecast(history, HORIZON, model, future, **options).groupby("covariate")["effect"]
    baselines = {"price": (history, future.assign(price=10)), "visits": (history.assign(visits=2), future)}
    for name, baseline in baselines.items():
        expected = get_forecast(history, future) - get_forecast(*baseline)
        assert np.abs(expected).max() > 1e-3
        np.testing.assert_allclose(effects.get_group(name), expected, atol=1e-4)


def test_a_table_without_covariates_is_refused(tables):
    with pytest.raises(ValueError, match="no covariate to explain"):
        hf_tsfm.explain_forecast(tables[0], HORIZON, "naive", id_column="shop", target="y")
