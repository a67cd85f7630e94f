"""Tables with a model that takes covariates and related targets in context."""

import logging

import numpy as np
import pandas as pd
import pytest

import hf_tsfm
from hf_tsfm.forecasting import model_selection
from tests.tiny import tiny_model, wave

HORIZON, LENGTH = 8, 120
ROLES = {"target": "y", "covariates": ["price", "offer"], "past_covariates": "visits"}
QUANTILES = ["q0.1", "q0.5", "q0.9"]


@pytest.fixture(scope="module")
def model():
    return tiny_model("timesfmx")


def make_table(length=LENGTH + HORIZON, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=length), "price": random.normal(size=length)})
    table["offer"], table["visits"] = random.choice(["none", "flyer"], length), wave(length, seed + 1)
    table["y"] = wave(length, seed) - 2 * table["price"] + (table["offer"] == "flyer")
    return table.assign(z=wave(length, seed + 2))


def forecast_tail(table, model, **options):
    is_future = table.index >= table.index.max() + 1 - HORIZON
    table = table.assign(**{name: table[name].mask(is_future) for name in ("y", "z", "visits")})
    return hf_tsfm.forecast(table, HORIZON, model, **options)


def test_covariates_reach_the_network_as_they_do_from_arrays(model):
    table = make_table()
    past, future = table[:LENGTH], table[LENGTH:]
    expected = model.forecast(
        [past["y"].to_numpy()],
        HORIZON,
        [0.1, 0.5, 0.9],
        past_features=[past[["price", "visits"]].to_numpy()],
        future_features=[future[["price"]].to_numpy()],
    )
    result = forecast_tail(table, model, target="y", covariates="price", past_covariates="visits")
    np.testing.assert_allclose(result[QUANTILES], expected.quantiles[0], atol=1e-4)


@pytest.mark.parametrize("option", [{"covariates": "offer"}, {"past_covariates": "visits"}, {"holidays": "US"}])
def test_each_kind_of_covariate_changes_the_forecast(model, option):
    table = make_table()
    table = table if "covariates" in option else table[:LENGTH]
    table = table.assign(y=table["y"].where(table.index < LENGTH))
    with_covariate = hf_tsfm.forecast(table, HORIZON, model, target="y", **option)
    without = hf_tsfm.forecast(table[:LENGTH], HORIZON, model, target="y")
    assert (with_covariate["timestamp"] == without["timestamp"]).all()
    assert not np.allclose(with_covariate["forecast"], without["forecast"], atol=1e-5)


def test_multivariate_forecasts_the_targets_of_each_id_as_one_group(model):
    shops = [make_table(100).assign(shop="a"), make_table(60, seed=5).assign(shop="b")]
    shops[0].loc[:19, "z"] = np.nan
    options = {"id_column": "shop", "target": ["y", "z"]}
    result = hf_tsfm.forecast(pd.concat(shops), HORIZON, model, multivariate=True, **options)
    expected = model.forecast([shop[["y", "z"]].to_numpy() for shop in shops], HORIZON).point
    np.testing.assert_allclose(result["forecast"], expected.swapaxes(1, 2).ravel(), atol=1e-4)
    independent = hf_tsfm.forecast(pd.concat(shops), HORIZON, model, **options)
    assert not np.allclose(result["forecast"], independent["forecast"], atol=1e-5)


@pytest.mark.parametrize("calibrate", [False, True])
@pytest.mark.parametrize("multivariate", [False, True])
def test_a_backtest_reads_only_known_covariates_after_a_cutoff(model, calibrate, multivariate):
    table = make_table(LENGTH + 3 * HORIZON)
    options = ROLES | {"target": ["y", "z"], "calibrate": calibrate, "multivariate": multivariate}
    expected = forecast_tail(table[: LENGTH + HORIZON], model, **options)
    table.loc[LENGTH:, ["y", "z", "visits"]] *= -1000
    table.loc[LENGTH + HORIZON :, ["price", "offer"]] = [1e6, "closed"]
    forecasts = hf_tsfm.backtest(table, HORIZON, model, windows=3, **options).forecasts
    first_window = forecasts[forecasts["cutoff"] == forecasts["cutoff"].min()]
    np.testing.assert_allclose(first_window[QUANTILES].head(2 * HORIZON), expected[QUANTILES], atol=1e-3)


def test_anomaly_scores_of_a_group_depend_on_no_later_row(model):
    table, options = make_table(150), {"target": ["y", "z"], "covariates": "price", "multivariate": True}
    table.loc[100, "z"] += 100
    result = hf_tsfm.detect_anomalies(table, model, 1e-4, **options)
    assert result.loc[result["score"].idxmax(), ["target", "timestamp"]].tolist() == ["z", table["date"][100]]
    earlier = result[result["timestamp"] < table["date"][LENGTH]]
    expected = hf_tsfm.detect_anomalies(table[:LENGTH], model, 1e-4, **options)
    np.testing.assert_allclose(earlier["score"], expected["score"], atol=1e-3)


def test_multivariate_with_one_target_changes_no_calibrated_interval(model):
    table = make_table(300)[["date", "y"]]
    results = [hf_tsfm.forecast(table, 4, model, calibrate=True, multivariate=each) for each in (False, True)]
    pd.testing.assert_frame_equal(*results)


def test_each_member_of_an_ensemble_takes_the_covariates_in_its_own_way(model):
    table, known = make_table(), {"target": "y", "covariates": ["price", "offer"]}
    ensemble = hf_tsfm.models.Ensemble([model, "seasonal-naive"], [3, 1])
    expected = 0.75 * forecast_tail(table, model, **ROLES)[QUANTILES]
    expected += 0.25 * forecast_tail(table, "seasonal-naive", **known)[QUANTILES]
    np.testing.assert_allclose(forecast_tail(table, ensemble, **ROLES)[QUANTILES], expected, atol=1e-6)
    with pytest.raises(ValueError, match="cannot use past_covariates"):
        forecast_tail(table, hf_tsfm.models.Ensemble(["naive", "seasonal-naive"]), **ROLES)


def test_static_covariates_are_refused(model):
    with pytest.raises(ValueError, match=r"cannot use static_covariates \(area\)"):
        hf_tsfm.forecast(make_table().assign(area=3), HORIZON, model, target="y", static_covariates="area")


def test_the_default_model_follows_the_table(model, tmp_path, monkeypatch, caplog):
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(model_selection, "DEFAULT_MODEL", "naive")
    monkeypatch.setattr(model_selection, "DEFAULT_COVARIATE_MODEL", str(tmp_path))
    table, options = make_table(), {"target": ["y", "z"], "multivariate": True}
    with caplog.at_level(logging.INFO, "hf_tsfm"):
        assert hf_tsfm.forecast(table, 1, target="y")["forecast"][0] == pytest.approx(table["y"].iloc[-1])
        pd.testing.assert_frame_equal(
            hf_tsfm.forecast(table, 1, **options), hf_tsfm.forecast(table, 1, model, **options)
        )
    assert "Model: naive" in caplog.text
    assert f"Model: {tmp_path}" in caplog.text

    # The regression explains this target exactly, so the second of the two averaged forecasts is the truth.
    table["y"] = 3 - 2 * table["price"].clip(-1, 1).round()
    table["price"] = table["price"].clip(-1, 1).round()
    direct, default = (forecast_tail(table, each, target="y", covariates="price") for each in (model, None))
    np.testing.assert_allclose(
        default["forecast"], (direct["forecast"] + table["y"][LENGTH:].to_numpy()) / 2, atol=1e-3
    )


@pytest.mark.slow
def test_the_default_model_forecasts_fewer_sales_at_higher_prices():
    random = np.random.default_rng(0)
    price = random.choice([10.0, 10, 10, 9, 8, 7], 52).repeat(7)
    sales = np.append(random.poisson(50 * (price / 10) ** -2.5), np.full(21, np.nan))
    table = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=385), "y": sales})
    table["price"] = np.append(price, np.repeat([10, 11, 12], 7))
    default, direct = (
        hf_tsfm.forecast(table, 21, model, covariates="price")["forecast"].to_numpy().reshape(3, 7).mean(axis=1)
        for model in (None, "amazon/chronos-2")
    )
    assert (np.diff(default) < 0).all()
    truth = 50 * np.array([1, 1.1, 1.2]) ** -2.5
    assert np.abs(default - truth).sum() < np.abs(direct - truth).sum()
