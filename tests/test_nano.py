"""The bundled model. tests/models/contract/ holds its weights to the contract."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModel

import hf_tsfm
from hf_tsfm.checkpoints import NANO_DIRECTORY
from hf_tsfm.checkpoints.digests import compute_weights_digest
from hf_tsfm.training.pretrain.recipe import load_recipe
from tests.hub.conftest import hub  # noqa: F401
from tests.tiny import assert_close, wave

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def nano():
    return hf_tsfm.load("nano")


def test_nano_is_small_and_asks_nothing_of_the_hub(hub):  # noqa: F811
    assert sum(file.stat().st_size for file in NANO_DIRECTORY.iterdir()) <= 16_000_000
    assert len(hf_tsfm.forecast(pd.DataFrame({"y": wave(50)}), 7, "nano")) == 7
    assert not hub.requests


def test_nano_is_the_model_of_its_recipe_and_of_its_card(nano):
    recipe = load_recipe(ROOT / "configs/pretrain/nano.yaml", {})
    assert {name: getattr(nano.config, name, "timesfmx") for name in recipe.model} == recipe.model
    windows = nano.config.provenance["windows"]
    assert {name for name in windows if not name.startswith("synthetic/")} == set(recipe.include)
    for directory in (NANO_DIRECTORY, ROOT / "model_cards/nano"):
        metadata = json.loads((directory / "card.json").read_text())
        assert metadata["weights"] == compute_weights_digest(nano)
        assert metadata["settings"]["steps"].startswith(f"{nano.config.provenance['steps']:,};")


def test_every_real_source_that_it_trained_on_states_a_licence(nano, data_root):
    licences = pd.read_csv(data_root / "corpus/index.csv", index_col="subset")["licence"]
    sources = [name for name in nano.config.provenance["windows"] if not name.startswith("synthetic/")]
    assert set(licences[sources]) == {"CC BY 4.0", "MIT"}


@pytest.mark.parametrize("period", [4, 7, 12, 24, 96])
def test_nano_continues_a_noisy_season_with_calibrated_intervals(nano, period):
    rng = np.random.default_rng(period)
    clean = 10 + np.sin(2 * np.pi * (np.arange(448) / period + rng.random((40, 1))))
    series = clean + 0.2 * rng.normal(size=clean.shape)
    result, future = nano.forecast(series[:, :400], 48, [0.1, 0.9]), series[:, 400:]
    # The mean is off by 0.64, and seasonal naive by 0.16.
    assert np.abs(result.point - clean[:, 400:]).mean() < 0.12
    assert 0.7 < ((result.quantiles[..., 0] < future) & (future < result.quantiles[..., -1])).mean() < 0.92


def test_nano_follows_a_short_trend_and_leaves_a_random_walk_where_it_is(nano):
    assert_close(nano.forecast([100 + 5.0 * np.arange(20)], 3).point[0], [200, 205, 210], tolerance=3)
    walks = np.random.default_rng(0).normal(size=(300, 324)).cumsum(axis=1)
    errors = (walks[:, 300:] - point for point in (nano.forecast(walks[:, :300], 24).point, walks[:, 299:300]))
    model_error, last_value_error = (np.abs(error).mean() for error in errors)
    assert model_error < 1.05 * last_value_error


def test_an_adapter_finds_it_again_by_name(tmp_path):
    table = pd.DataFrame({"y": np.tile([1.0, 9, 2, 2, 7], 60)})
    tuned = hf_tsfm.fit(table, 5, "nano", tmp_path, max_steps=10, lora=True)
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == "nano"
    expected = tuned.forecast([wave(60)], 5).point
    for opened in (hf_tsfm.load(tmp_path / "adapter"), AutoModel.from_pretrained(tmp_path)):
        assert_close(opened.forecast([wave(60)], 5).point, expected)


def test_nano_is_published_with_its_scores_and_credits(nano, hub):  # noqa: F811
    hf_tsfm.publish("nano", "ada/nano")
    card = hub.repos["model", "ada/nano"].files["README.md"].decode()
    assert all(words in card for words in ("Zero-shot suite", "TimesFM 2.5", "CC BY 4.0"))
    torch.testing.assert_close(hf_tsfm.load("ada/nano").state_dict(), nano.state_dict())


def test_nano_forecasts_lower_sales_at_a_higher_price():
    rng = np.random.default_rng(0)
    prices = np.append(rng.choice([10, 10, 10, 9, 8, 7], 52).repeat(7), np.repeat([10, 11, 12], 7))
    table = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=385), "price": prices})
    table["y"] = rng.poisson(50 * (prices / 10) ** -2.5)
    result = hf_tsfm.forecast(table[:364], 21, "nano", future=table[364:].drop(columns="y"))
    at_10, at_11, at_12 = result["forecast"].to_numpy().reshape(3, 7).mean(1)
    assert at_10 == pytest.approx(50, rel=0.1) and at_10 > at_11 + 5 > at_12 + 5


def test_the_mean_follows_a_sharp_season_about_as_well_as_the_median(nano):
    season = np.tile([0.97, 0.9, 0.98, 0.95, 0.99, 0.96, 0.99, 0.99, 0.98, 1.02, 1.05, 1.35], 31)
    values = 100 * np.exp(0.005 * np.arange(372)) * season * np.random.default_rng(0).normal(1, 0.004, (8, 372))
    result = nano.forecast(values[:, :-12], 12)
    mean_error, median_error = (np.abs(point - values[:, -12:]).mean() for point in (result.mean, result.point))
    # The mean's head alone has four times the median's error.
    assert mean_error < 1.2 * median_error
