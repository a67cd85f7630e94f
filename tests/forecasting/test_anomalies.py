"""Anomaly scores, events and the false alarm rate."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom

import hf_tsfm
from hf_tsfm.utils.messages import TsfmWarning
from tests.tiny import tiny_model

MODELS = {
    "seasonal-naive": hf_tsfm.load("seasonal-naive"),
    "naive": hf_tsfm.load("naive"),
    "timesfm": tiny_model("timesfm"),
    "point": tiny_model("patchtst", quantile_levels=None),
}


def make_hourly_table(*series):
    times = pd.date_range("2024", periods=len(series[0]), freq="h")
    return pd.DataFrame({f"s{index}": values for index, values in enumerate(series)}, index=times)


def make_series(length=600, seed=0, amplitude=10):
    """Return a daily sine wave with noise of standard deviation 1."""
    return (
        50 + amplitude * np.sin(np.arange(length) * 2 * np.pi / 24) + np.random.default_rng(seed).normal(size=length)
    )


def score_series(*series, model="seasonal-naive", **options):
    return hf_tsfm.detect_anomalies(make_hourly_table(*series), MODELS[model], **options)


def find_anomalies(values, **options):
    """Return the anomalies' indices, at a rate so low that there are no false alarms."""
    return np.flatnonzero(score_series(values, false_alarm_rate=1e-5, **options)["is_anomaly"]).tolist()


@pytest.mark.parametrize(
    ("model", "noise", "rate"),
    [
        ("seasonal-naive", "normal", 0.01),
        ("seasonal-naive", "heavy", 0.05),
        ("naive", "walk", 0.01),
        ("timesfm", "heavy", 0.01),
        ("point", "normal", 0.05),
    ],
)
def test_clean_series_are_flagged_at_about_the_rate(model, noise, rate):
    random = np.random.default_rng(0)
    values = random.standard_t(3, (10, 900)) if noise == "heavy" else random.normal(size=(10, 900))
    result = score_series(*(values.cumsum(axis=1) if noise == "walk" else values), model=model, false_alarm_rate=rate)
    low, high = binom.interval(0.999, result["score"].count(), rate)
    assert low <= result["is_anomaly"].sum() <= high


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "spikes",
    [{400: 15}, {400: 15, 401: 15}, {400: 15, 424: 15, 448: 15}, {400: 1e6, 410: -15}, {100: 20, 130: 20}],
    ids=["single", "adjacent", "a season apart", "after a huge one", "early"],
)
def test_spikes_are_flagged_and_nothing_else(model, spikes):
    values = make_series(amplitude=10 if model == "seasonal-naive" else 0)
    values[list(spikes)] += list(spikes.values())
    assert find_anomalies(values, model=model) == list(spikes)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("early", [0, 5, 20])
def test_a_spike_before_the_first_score_masks_no_later_anomaly(model, early):
    values = make_series(300, amplitude=0)
    values[[early, 120]] += [1000, 20]
    assert find_anomalies(values, model=model) == [120]


@pytest.mark.slow
def test_pretrained_timesfm_finds_spikes_and_one_event_in_a_shift():
    spiky, shifted = make_series(), make_series(seed=1)
    spiky[[400, 410, 424]] += [500, -15, 15]
    shifted[403:] += 20
    result = hf_tsfm.detect_anomalies(make_hourly_table(spiky, shifted), false_alarm_rate=1e-5)
    assert result["event"][result["is_anomaly"]].to_dict() == {400: 1, 410: 2, 424: 3, 1003: 4, 1004: 4, 1005: 4}


@pytest.mark.parametrize("model", ["seasonal-naive", "naive", "point"])
def test_a_level_shift_is_one_event(model):
    values = make_series(amplitude=10 if model == "seasonal-naive" else 0)
    values[403:] += 20
    events = score_series(values, model=model, false_alarm_rate=1e-5)["event"]
    assert events[events > 0].to_dict() == {403: 1, 404: 1, 405: 1}


def test_an_outage_is_not_flagged_again_a_season_later():
    values = make_series()
    values[400:409] = 0
    assert find_anomalies(values) == [400, 401, 402]


def test_a_long_season_needs_no_forecast_for_each_value(monkeypatch):
    values = 50 + 10 * np.sin(np.arange(6000) * 2 * np.pi / 1440) + np.random.default_rng(0).normal(size=6000)
    values[4000] += 15
    table = pd.DataFrame({"y": values}, index=pd.date_range("2024", periods=6000, freq="min"))
    counts, model_class = [], type(MODELS["naive"])
    predict = model_class.predict
    monkeypatch.setattr(
        model_class,
        "predict",
        lambda model, request, *rest: counts.append(len(request.groups)) or predict(model, request, *rest),
    )
    result = hf_tsfm.detect_anomalies(table, "seasonal-naive", 1e-5, season_length=1440)
    assert np.flatnonzero(result["is_anomaly"]).tolist() == [4000]
    np.testing.assert_allclose(result["forecast"][2000:5000], values[560:3560])
    assert max(counts) < 100


def test_a_constant_series_flags_only_its_spikes():
    values = np.full(400, 5.0)
    assert find_anomalies(values) == []
    values[[200, 300]] = 6
    assert find_anomalies(values) == [200, 300]


@settings(max_examples=10)
@given(st.integers(70, 290), st.sampled_from(list(MODELS)), st.integers(-9, 12))
def test_a_score_depends_on_no_later_value_no_other_series_and_no_unit(cutoff, model, power):
    values = make_series(300, seed=cutoff)
    values[[60, cutoff - 2]] += 30
    values[cutoff:] *= 100
    whole = score_series(values * 10.0**power, make_series(300, seed=1), model=model)[:cutoff]
    np.testing.assert_allclose(
        whole["score"], score_series(values[:cutoff], model=model)["score"], rtol=1e-3, atol=1e-3
    )


def test_the_table_has_a_row_for_each_value_and_agrees_with_itself():
    values = make_series(300) - 38
    values[[150, 151]], values[200] = np.nan, 40
    result = score_series(values.clip(0), false_alarm_rate=0.05)
    names = "id target timestamp actual forecast lower upper score is_anomaly event"
    assert list(result) == names.split()
    assert result["timestamp"].tolist() == make_hourly_table(values).dropna().index.tolist()
    outside = (result["actual"] < result["lower"]) | (result["actual"] > result["upper"])
    assert result["is_anomaly"].tolist() == outside.tolist() == (result["event"] > 0).tolist()
    assert result["score"].isna().tolist() == [True] * 47 + [False] * 251
    assert result["actual"][result["score"].idxmax()] == 40
    assert result["lower"].min() == 0


@pytest.mark.parametrize("model", ["seasonal-naive", "timesfm"])
def test_a_covariate_explains_what_would_be_an_anomaly(model):
    promotion = np.isin(np.arange(403), [20, 45, 90, 170, 260, 330, 401]) * 1.0
    table = make_hourly_table(make_series(403, amplitude=0) + 30 * promotion).assign(promotion=promotion)
    without_covariate = hf_tsfm.detect_anomalies(table, MODELS[model], 1e-4, target="s0")
    with_covariate = hf_tsfm.detect_anomalies(table, MODELS[model], 1e-4, covariates="promotion")
    assert (without_covariate["score"][[330, 401]] > 1).all()
    assert (with_covariate["score"][[330, 401]] < 1).all()


def test_a_model_of_several_channels_scores_each():
    first, second = make_series(300, amplitude=0), make_series(300, seed=1, amplitude=0)
    second[250] += 30
    result = hf_tsfm.detect_anomalies(make_hourly_table(first, second), tiny_model("cats", num_input_channels=2), 1e-5)
    assert np.flatnonzero(result["is_anomaly"]).tolist() == [550]


def test_an_infinite_value_is_refused_or_skipped():
    infinite_values = make_series(300)
    infinite_values[10] = np.inf
    with pytest.raises(ValueError, match=r"s1.*infinite"):
        score_series(make_series(300), infinite_values, model="timesfm")
    with pytest.warns(TsfmWarning, match="Skipped 1 series: 's1'"):
        assert set(score_series(make_series(300), infinite_values, model="timesfm", on_error="skip")["target"]) == {
            "s0"
        }


def test_short_series_are_reported():
    short = np.where(np.arange(200) < 190, np.nan, 1)
    with pytest.warns(TsfmWarning, match="1 of 2 series have no scores. Series 's1'"):
        assert score_series(make_series(200), short).groupby("target")["score"].count().tolist() == [153, 0]
    for length in (5, 40):
        with pytest.raises(ValueError, match="No point can be scored"):
            score_series(make_series(length))


@pytest.mark.parametrize(
    "bad",
    [{"false_alarm_rate": rate} for rate in (0, 5, np.nan, "1%")]
    + [{"step": 0}, {"step": 1.5}, {"quantile_levels": [0.1]}],
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        score_series(make_series(), **bad)


def test_the_plot_shows_the_series_with_the_highest_scores(tmp_path):
    series = [make_series(120, seed) for seed in range(9)]
    for values in series[1:]:
        values[100] += 50
    score_series(*series, plot=tmp_path / "result.svg")
    svg_text = (tmp_path / "result.svg").read_text()
    assert [f">s{index}<" in svg_text for index in range(9)] == [False] + [True] * 8
