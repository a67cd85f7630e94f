"""A forecast does not depend on its batch, its padding, its group's order or its units."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_tsfm.models import ARCHITECTURES, ForecastRequest
from tests.models.contract.variants import (
    DEFAULT_VARIANTS,
    DEVICE,
    KNOWN,
    PAST,
    QUANTILE_VARIANTS,
    TARGET,
    UNIVARIATE_VARIANTS,
    VARIANTS,
    build_template,
    compute_outputs,
    parametrize_model,
    stack_outputs,
)
from tests.tiny import assert_close, build_request, wave

NANO_TAILS = pytest.mark.xfail(
    raises=AssertionError,
    strict=False,
    reason="after two points, nano's outer quantiles lie hundreds of std out, where float32 rounding exceeds 1e-4 std",
)


class TestIndependence:
    @pytest.mark.parametrize(
        ("model", "short_length"),
        [*((name, 2) for name in VARIANTS if name != "nano"), ("nano", 24), pytest.param("nano", 2, marks=NANO_TAILS)],
        indirect=["model"],
    )
    def test_of_batch_order_and_batch_size(self, model, short_length):
        lengths = [1, short_length, 31, 33, 100, 70, 14]
        series = [wave(length, length) * 10**power for power, length in enumerate(lengths)]
        series[4][[10, 11, 50, 99]] = np.nan
        together, reversed_order = compute_outputs(model, series), compute_outputs(model, series[::-1], batch_size=3)
        for index, values in enumerate(series):
            assert_close(compute_outputs(model, [values])[0], together[index], np.nanstd(values))
            assert_close(reversed_order[-1 - index], together[index], np.nanstd(values))

    @parametrize_model(VARIANTS)
    def test_of_padding(self, model):
        values = 500 + wave(40)
        padded = np.concatenate([np.full(77, np.nan), values])
        assert_close(compute_outputs(model, [padded]), compute_outputs(model, [values]))
        batches = (
            torch.tensor(x, device=DEVICE)[None, :, None].repeat(1, 1, model.config.num_input_channels)
            for x in (values, padded)
        )
        assert_close(*(model(batch).point.detach() for batch in batches))

    @parametrize_model(DEFAULT_VARIANTS)
    def test_of_channels_unless_the_model_joins_them(self, model):
        table = np.stack([wave(50, 1), 1000 * wave(50, 2), wave(50, 3)], axis=1)
        table[:7, 2] = np.nan
        together = compute_outputs(model, [table, table[:30]])
        alone = compute_outputs(model, [table[:, 0], table[:30, 2]])
        difference = np.abs([together[0, :, 0], together[1, :, 2]] - alone).max()
        assert (difference < 1e-4) == (model.capabilities.variates == "independent")

    @parametrize_model(UNIVARIATE_VARIANTS)
    def test_of_what_follows_a_cutoff(self, model):
        values = wave(150)
        values[[20, 38, 39, 40, 41, 95]] = np.nan
        cutoffs = [1, 8, 16, 21, 24, 40, 48, 48, 96, 101, 104, 150]
        shared = model.forecast_at(values, [0, 150], [0] * len(cutoffs), cutoffs, 40, non_negative="no")
        assert_close(stack_outputs(shared), compute_outputs(model, [values[:cutoff] for cutoff in cutoffs]))


@parametrize_model([name for name in ARCHITECTURES if build_template(name).capabilities.covariates == "in_context"])
class TestGroups:
    @pytest.fixture
    def rows(self):
        categories = np.random.default_rng(0).integers(3, size=100).astype(float)
        return [
            (wave(80, 1) + categories[:80], TARGET, False),
            (wave(80, 2), PAST, False),
            (wave(100, 3), KNOWN, False),
            (categories, KNOWN, True),
            ((np.arange(100) > 84).astype(float), KNOWN, False),
        ]

    def predict(self, model, group_rows, cutoff=80, **arguments):
        arguments = build_request(group_rows) | {"cutoffs": [cutoff] * len(group_rows)} | arguments
        return stack_outputs(model.predict(ForecastRequest(**arguments, horizon=20, non_negative="no")))

    def test_every_covariate_changes_the_forecast(self, model, rows):
        expected = self.predict(model, [rows])
        for index in range(1, len(rows)):
            assert np.abs(self.predict(model, [rows[:index] + rows[index + 1 :]]) - expected).max() > 1e-3

    def test_the_order_of_variates_and_other_groups_make_no_difference(self, model, rows):
        pair = [(wave(80, 5), TARGET, False), (wave(90, 6), TARGET, False)]
        together = self.predict(model, [pair[::-1], rows[::-1], rows[:1], rows[:2]])
        separate = [self.predict(model, [group]) for group in (pair, rows, rows[:1], rows[:2])]
        assert_close(together, np.concatenate([separate[0][::-1], *separate[1:]]))

    @pytest.mark.parametrize("factor", [1e-9, 1e12])
    def test_the_units_of_covariates_make_no_difference(self, model, rows, factor):
        rescaled = [rows[0], *(((values + 1000) * factor, *rest) for values, *rest in rows[1:])]
        assert_close(self.predict(model, [rescaled]), self.predict(model, [rows]))

    @pytest.mark.parametrize("row_count", [3, 4])
    def test_only_known_covariates_are_read_after_a_cutoff_and_only_through_the_horizon(self, model, rows, row_count):
        cutoffs, rows = [24, 40, 43, 56], rows[:row_count]
        shared = self.predict(model, [rows], groups=[0] * 4, cutoffs=cutoffs)
        for outputs, cutoff in zip(shared, cutoffs, strict=True):
            corrupted = [
                (np.where(np.arange(len(values)) < cutoff + 20 * (role == KNOWN), values, -1e6), role, is_categorical)
                for values, role, is_categorical in rows
            ]
            assert_close(self.predict(model, [corrupted], cutoff)[0], outputs)

    def test_forecast_and_forward_agree_with_a_request(self, model):
        values = np.stack([wave(76, seed) for seed in range(3)], axis=1)
        roles = [TARGET, KNOWN, PAST]
        request = build_request([[(row, role, False) for row, role in zip(values.T, roles, strict=True)]])
        expected = model.predict(ForecastRequest(**request, cutoffs=[60], horizon=16)).quantiles
        covariates = {"past_features": [values[:60, 1:]], "future_features": [values[60:, 1:2]]}
        assert_close(model.forecast([values[:60, 0]], 16, **covariates).quantiles, expected)
        past, future = torch.tensor(values, device=DEVICE)[None].split([60, 16], dim=1)
        assert_close(
            model(past, future, variate_roles=torch.tensor([roles], device=DEVICE)).quantiles[:, :, 0].detach(),
            expected,
        )

    def test_only_targets_have_a_loss_and_group_ids_separate_groups(self, model):
        past, future = (
            torch.randn(2, 76, 4, generator=torch.Generator().manual_seed(0)).to(DEVICE).split([60, 16], dim=1)
        )
        roles, group_ids = torch.tensor([[[TARGET, PAST, KNOWN, KNOWN]] * 2, [[0, 0, 0, 1]] * 2], device=DEVICE)
        expected = model(past[..., :3], future[..., :3], variate_roles=roles[:, :3])
        future[..., 1] = 99
        actual = model(past, future, variate_roles=roles, group_ids=group_ids)
        assert_close(actual.loss.item(), expected.loss.item())
        assert_close(actual.point[..., 0].detach(), expected.point[..., 0].detach())


class TestScale:
    @pytest.mark.parametrize("variant", VARIANTS)
    @settings(max_examples=4)
    @given(power=st.integers(-9, 12), shift=st.floats(-1e3, 1e3), length=st.integers(2, 120))
    def test_forecasts_follow_the_units(self, variant, power, shift, length):
        values, factors = wave(length), np.array([1e-9, 10.0**power, 1e12])
        outputs = compute_outputs(build_template(variant), [values, *np.outer(factors, values + shift)])
        assert_close(outputs[1:] / factors[:, None, None] - shift, outputs[[0, 0, 0]], values.std())

    @parametrize_model(UNIVARIATE_VARIANTS)
    @pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05), ("int8", 0.1)])
    def test_a_high_level_keeps_its_detail(self, model, precision, tolerance):
        if precision == "int8" and DEVICE != "cpu":
            pytest.skip("int8 runs on the CPU only")
        expected = compute_outputs(model, [wave(70)], 10)[0]
        outputs = compute_outputs(model.set_precision(precision), [1e9 + wave(70), 5000 + 0.002 * wave(70)], 10)
        for actual in (outputs[0] - 1e9, (outputs[1] - 5000) / 0.002):
            assert_close(actual, expected, tolerance=tolerance)
            assert precision == "fp32" or np.abs(actual - expected).max() > 1e-5

    @parametrize_model(UNIVARIATE_VARIANTS)
    def test_bfloat16_weights_give_the_same_forecast_at_any_level(self, model):
        # These values are exact at both levels, so the network's input is the same.
        values = np.round(64 * wave(70))
        expected = compute_outputs(model, [values], 10)
        low, high = (compute_outputs(model.bfloat16(), [level + values], 10) - level for level in (0, 2**30))
        assert_close(high, low, values.std())
        assert np.abs(low - expected).mean() < 0.03 * values.std()

    @parametrize_model(VARIANTS)
    def test_a_long_constant_history_gives_that_constant(self, model):
        levels = np.array([7, 0, 1e6, -0.1])
        assert (compute_outputs(model, [np.full(60, level) for level in levels]) == levels[:, None, None]).all()

    @parametrize_model(QUANTILE_VARIANTS)
    def test_a_short_constant_history_gives_an_interval_of_nonzero_width(self, model):
        result = model.forecast([[5], [3, 3], [0], [-2e-9, np.nan, -2e-9]], 20, [0.1, 0.3, 0.9])
        assert (result.point.T == [5, 3, 0, -2e-9]).all()
        assert (0.4 * np.array([5, 3, 1, 2e-9]) < result.quantiles[..., 2].T - result.point.T).all()
        assert (result.quantiles[[0, 1, 3], :, 1] < result.point[[0, 1, 3]]).all()
        assert result.quantiles[:3].min() == 0

    @parametrize_model(QUANTILE_VARIANTS)
    def test_the_clamp_is_decided_for_each_series(self, model):
        spikes = np.tile([50.0] + [0.0] * 9, 8)
        free, auto, clamped = (
            model.forecast([spikes, -spikes], 20, non_negative=mode).quantiles for mode in ("no", "auto", "yes")
        )
        assert free[0].min() < 0
        assert_close(auto, [free[0].clip(0), free[1]])
        assert_close(clamped, free.clip(0))
