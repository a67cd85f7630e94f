"""Chronos checkpoints, against the chronos-forecasting package."""

import sys

import numpy as np
import pytest
import torch

import hf_tsfm
from hf_tsfm.models import ForecastRequest, VariateRole
from tests.tiny import assert_close, build_request, wave

chronos = pytest.importorskip("chronos")

LEVELS = [0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95]
SIZES = {"d_model": 32, "d_kv": 6, "d_ff": 48, "num_layers": 2, "num_heads": 4}
FORECASTING = {
    "context_length": 96,
    "input_patch_size": 8,
    "input_patch_stride": 8,
    "output_patch_size": 8,
    "max_output_patches": 3,
    "quantiles": LEVELS,
    "use_reg_token": True,
    "use_arcsinh": True,
}
pytestmark = pytest.mark.filterwarnings("ignore:We recommend keeping prediction length")


def save_random_checkpoint(model, directory):
    """Randomize the weights, with a rising output bias so that the quantiles do not cross."""
    for name, parameter in model.named_parameters():
        scale = 0.02 if name.startswith("output") else 0.15
        parameter.data = torch.randn_like(parameter) * scale + ("norm" in name)
    model.output_patch_embedding.residual_layer.bias.data += torch.linspace(-2, 2, len(LEVELS)).repeat_interleave(8)
    model.save_pretrained(directory)
    return directory


def load_both(name):
    return hf_tsfm.load(name, device="cpu"), chronos.BaseChronosPipeline.from_pretrained(name, device_map="cpu")


@pytest.fixture(scope="module", params=["tiny", pytest.param("amazon/chronos-2", marks=pytest.mark.slow)])
def chronos2(request, tmp_path_factory):
    if "/" in request.param:
        with hf_tsfm.checkpoints.limit_hub_timeout():
            return load_both(request.param)
    from chronos.chronos2.config import Chronos2CoreConfig

    torch.manual_seed(0)
    config = Chronos2CoreConfig(**SIZES, chronos_config=FORECASTING, chronos_pipeline_class="Chronos2Pipeline")
    return load_both(save_random_checkpoint(chronos.Chronos2Model(config), tmp_path_factory.mktemp("chronos2")))


def make_item(length, horizon, seed=0, target_count=1, has_categories=False):
    generator = np.random.default_rng(seed)
    price, visits = 10 + generator.normal(size=length + horizon), 100 * wave(length, seed + 9)
    target = np.stack([50 + 5 * wave(length, seed + index) - price[:length] for index in range(target_count)])
    target[0, [3, length - 1]] = visits[: length // 2] = np.nan
    past, future = {"visits": visits, "price": price[:length]}, {"price": price[length:]}
    past["launch"], future["launch"] = np.zeros(length), np.arange(horizon) % 2.0
    if has_categories:
        events = generator.choice(["a", "b", "c"], length + horizon)
        events[-1] = "unseen"
        past["event"], future["event"] = events[:length], events[length:]
        target += 4 * (events[:length] == "b")
    return {"target": target, "past_covariates": past, "future_covariates": future}


def convert_items(items, horizon):
    groups = []
    for item in items:
        rows = [(row, VariateRole.TARGET, False) for row in np.atleast_2d(item["target"])]
        for name, past in item.get("past_covariates", {}).items():
            future = item["future_covariates"].get(name)
            row = past if future is None else np.concatenate([past, future])
            is_categorical = row.dtype.kind == "U"
            role = VariateRole.PAST_COVARIATE if future is None else VariateRole.KNOWN_COVARIATE
            rows.append((np.unique(row, return_inverse=True)[1] if is_categorical else row, role, is_categorical))
        groups.append(rows)
    cutoffs = [item["target"].shape[-1] for item in items]
    return ForecastRequest(**build_request(groups), cutoffs=cutoffs, horizon=horizon, non_negative="no")


def assert_parity(models, items, horizon, max_distance=np.inf, **options):
    model, peer = models
    actual = model.predict(convert_items(items, horizon)).quantiles
    expected = torch.cat([peer.predict([item], horizon, **options)[0] for item in items]).mT.double().numpy()
    # The peer leaves crossed quantiles as they are. We repair them outward from the median.
    median = model.config.quantile_levels.index(0.5)
    expected[..., median:] = np.maximum.accumulate(expected[..., median:], axis=-1)
    expected[..., median::-1] = np.minimum.accumulate(expected[..., median::-1], axis=-1)
    std = np.concatenate([np.nanstd(np.atleast_2d(item["target"]), axis=1) for item in items])[:, None, None]
    is_compared = np.abs(expected - expected[..., median, None]) <= max_distance * std
    assert_close((actual / std)[is_compared], (expected / std)[is_compared])


class TestChronos2:
    def test_ragged_series_with_gaps(self, chronos2):
        series = [3 + wave(length, length) for length in (5, 9, 16, 70, 71, 200)]
        series[3][20:50] = series[4][-3:] = series[4][:10] = np.nan
        assert_parity(chronos2, [{"target": values} for values in series], 13)

    def test_a_history_of_two_points(self, chronos2):
        # Its outer quantiles lie up to hundreds of standard deviations out, where sinh amplifies float32 rounding.
        assert_parity(chronos2, [{"target": 3 + wave(2, 2)}], 13, max_distance=20)

    def test_groups_of_targets(self, chronos2):
        items = [{"target": make_item(40 + count, 0, count, count)["target"]} for count in (3, 1, 2, 3)]
        assert_parity(chronos2, items, 16)

    @pytest.mark.parametrize(("target_count", "has_categories"), [(1, False), (1, True), (2, True)])
    def test_covariates(self, chronos2, target_count, has_categories):
        items = [make_item(length, 10, length, target_count, has_categories) for length in (30, 90, 55)]
        assert_parity(chronos2, items, 10)

    def test_a_horizon_past_one_forward_pass(self, chronos2):
        config = chronos2[0].config
        horizon = config.prediction_length + (35 if config.prediction_length < 100 else 20)
        items = [{"target": 3 + wave(50)}]
        assert_parity(chronos2, items + ([make_item(70, horizon)] if horizon < 100 else []), horizon)

    def test_values_that_overflow_the_peer(self, chronos2):
        model = chronos2[0]
        assert_close(model.forecast([1e20 * wave(50)], 5).quantiles / 1e20, model.forecast([wave(50)], 5).quantiles)


@pytest.fixture(scope="module")
def chronos3(tmp_path_factory):
    from chronos.chronos3.config import Chronos3Config

    torch.manual_seed(0)
    model = chronos.Chronos3Model(Chronos3Config(**SIZES, chronos_config=FORECASTING))
    return load_both(save_random_checkpoint(model, tmp_path_factory.mktemp("chronos3")))


class TestChronosPackage:
    def test_chronos_3_reads_covariates_and_keeps_groups_apart(self, chronos3):
        assert chronos3[0].capabilities.covariates == "in_context"
        items = [make_item(length, 10, length) for length in (30, 55)] + [{"target": wave(20)}]
        assert_parity(chronos3, items, 10, cross_learning=False, clip_nonnegative=False)

    def test_a_missing_package_is_named(self, chronos3, monkeypatch):
        monkeypatch.setitem(sys.modules, "chronos", None)
        with pytest.raises(ValueError, match=r"hf-tsfm\[chronos\]"):
            hf_tsfm.load(chronos3[0].name_or_path)

    @pytest.mark.slow
    def test_chronos_bolt(self):
        with hf_tsfm.checkpoints.limit_hub_timeout():
            model, peer = load_both("amazon/chronos-bolt-small")
        series = [wave(100), 5 + wave(33, 1)]
        expected = torch.cat([peer.predict(torch.tensor(values).float(), 24) for values in series]).mT
        assert_close(model.forecast(series, 24).quantiles, expected)
        assert model.capabilities.covariates == "none"
