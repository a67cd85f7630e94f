"""Google's weights, against the package that Google runs them with."""

import numpy as np
import pytest
from transformers import AutoModel, pipeline

import hf_tsfm
from benchmarks.timesfm_peers import OFFICIAL_ID, PORT_ID, make_official_peer
from tests.tiny import assert_close, wave

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def google_model():
    return hf_tsfm.load(OFFICIAL_ID, device="cpu")


@pytest.fixture(scope="module")
def series():
    with_gaps = 3 * wave(200, 1)
    with_gaps[:5] = with_gaps[50:90] = with_gaps[-3:] = np.nan
    falling = np.linspace(100, 1, 150) + wave(150, 2).clip(-1)
    flat_start = np.concatenate([np.full(64, 2.0), 2 + wave(64, 3)])
    return [wave(256), 500 + 20 * wave(70, 4), wave(33, 5).cumsum(), wave(2, 6), with_gaps, falling, flat_start]


def standardize(forecasts, series):
    return np.stack([forecast / np.nanstd(values) for forecast, values in zip(forecasts, series, strict=True)])


@pytest.mark.parametrize("name", [OFFICIAL_ID, PORT_ID])
def test_both_layouts_give_the_official_deciles(name, series):
    model = hf_tsfm.load(name, device="cpu")
    assert model.num_parameters() == 231_289_280
    ours, theirs = model.forecast(series, 128), make_official_peer(256, 128, len(series))(series)
    assert_close(standardize(ours.quantiles, series), standardize(theirs[..., 1:], series))
    assert_close(standardize(ours.mean, series), standardize(theirs[..., 0], series))


def test_decoding_gives_the_official_forecast(google_model, series):
    ours, theirs = google_model.forecast(series, 400), make_official_peer(256, 400, len(series))(series)
    assert_close(standardize(ours.quantiles, series), standardize(theirs[..., 1:], series))


def test_intervals_of_a_random_walk_keep_growing_past_the_long_head(google_model):
    walk = np.random.default_rng(0).normal(size=512).cumsum()
    quantiles = google_model.forecast([walk], 1300, non_negative="no").quantiles[0]
    width = quantiles[:, -1] - quantiles[:, 0]
    for join in range(128, 1300, 128):
        assert width[join : join + 8].mean() > 0.8 * width[join - 8 : join].mean()
    assert width[-1] > width[1023] > width[10]


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.005), ("int8", 0.03)])
def test_lower_precisions_stay_close_on_a_high_level(google_model, precision, tolerance):
    reduced = hf_tsfm.load(OFFICIAL_ID, precision, "cpu").forecast([1e9 + wave(256)], 24).point - 1e9
    assert 0 < np.abs(reduced - google_model.forecast([wave(256)], 24).point).mean() < tolerance


def test_saved_again_it_opens_with_auto_model(google_model, series, tmp_path):
    google_model.save_pretrained(tmp_path)
    reopened = AutoModel.from_pretrained(tmp_path)
    assert isinstance(reopened, hf_tsfm.TsfmTimesFmForPrediction)
    assert_close(reopened.forecast(series, 24).quantiles, google_model.forecast(series, 24).quantiles)


def test_the_pipeline_does_not_mistake_it_for_the_older_network(google_model, series):
    pipe = pipeline("time-series-forecasting", model=OFFICIAL_ID, device="cpu")
    assert_close(pipe(series, horizon=24).quantiles, google_model.forecast(series, 24).quantiles)
