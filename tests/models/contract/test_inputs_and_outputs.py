"""Every model takes any history, horizon and missing values, honors its arguments, and orders its quantiles."""

import copy

import numpy as np
import pytest
import torch

from hf_tsfm.models import ForecastModel
from tests.models.contract.variants import (
    DEFAULT_VARIANTS,
    DEVICE,
    QUANTILE_VARIANTS,
    UNIVARIATE_VARIANTS,
    VARIANTS,
    build_batch,
    build_template,
    compute_outputs,
    parametrize_model,
    stack_outputs,
)
from tests.tiny import assert_close, wave


class TestLengths:
    @parametrize_model(UNIVARIATE_VARIANTS)
    @pytest.mark.parametrize("horizon", [1, 17, 70])
    def test_any_history_and_horizon(self, model, horizon):
        result = model.forecast([wave(length * 2).reshape(-1, 2) for length in (1, 2, 14, 31, 33, 300)], horizon)
        assert result.point.dtype == np.float64
        assert stack_outputs(result).shape == (6, horizon, 2, 2 + len(model.config.quantile_levels or ()))
        assert np.isfinite(stack_outputs(result)).all()

    # A group model reads its whole horizon at once, so its first steps depend on the horizon's length.
    @parametrize_model([name for name in VARIANTS if build_template(name).capabilities.covariates == "none"])
    def test_a_longer_horizon_only_adds_steps(self, model):
        assert_close(compute_outputs(model, [wave(50)], 70)[:, :35], compute_outputs(model, [wave(50)], 35))

    @parametrize_model(QUANTILE_VARIANTS)
    def test_intervals_do_not_collapse_after_the_direct_horizon(self, model):
        direct_horizon = model.capabilities.max_direct_horizon
        quantiles = model.forecast([wave(90).cumsum()], 3 * direct_horizon, non_negative="no").quantiles[0]
        widths = quantiles[:, -1] - quantiles[:, 0]
        if model.config.model_type == "tsfm_chronos2":
            # It predicts later intervals from several paths. The others extrapolate theirs.
            assert widths[direct_horizon:].mean() > 0.9 * widths[:direct_horizon].mean() > 0
        else:
            assert (np.diff(widths[direct_horizon - 1 :]) >= -1e-9).all()
            assert widths[direct_horizon] > 0.5 * widths[:direct_horizon].mean() > 0


class TestMissingValues:
    @parametrize_model(VARIANTS)
    def test_a_gap_is_read_neither_as_zeros_nor_as_absent_steps(self, model):
        values = 1000 + wave(90)
        with_gaps = values.copy()
        with_gaps[[0, 5, 89]] = with_gaps[70:77] = np.nan
        outputs = compute_outputs(model, [with_gaps, with_gaps - 1000, with_gaps[~np.isnan(with_gaps)]])
        assert_close(outputs[0] - 1000, outputs[1])
        assert np.abs(outputs[0] - outputs[2]).max() > 1e-3

    @parametrize_model(UNIVARIATE_VARIANTS)
    @pytest.mark.parametrize("fraction", [0.6, 1.5])
    def test_a_forecast_starts_before_a_trailing_gap_of_over_half_the_context(self, model, fraction):
        gap = int(fraction * model.config.context_length)
        stale = np.concatenate([wave(50), np.full(gap, np.nan)])
        assert_close(compute_outputs(model, [stale], 10), compute_outputs(model, [wave(50)], gap + 10)[:, gap:])

    @parametrize_model(VARIANTS)
    def test_the_loss_leaves_out_missing_values(self, model):
        past, future = build_batch(model)
        future[:, 5:] = past[0, 10:30] = torch.nan
        if model.capabilities.covariates != "in_context":
            assert_close(model(past, future).loss.item(), model(past, future[:, :5]).loss.item())
        padded = torch.cat([past, past[:1] * torch.nan]), torch.cat([future, future[:1] * torch.nan])
        if not getattr(model.config, "mask_ratio", None):
            assert_close(model(*padded).loss.item(), model(past, future).loss.item())
        past[1] = future[2] = torch.nan
        model.train()(past, future).loss.backward()
        assert all(parameter.grad is None or parameter.grad.isfinite().all() for parameter in model.parameters())

    @parametrize_model(UNIVARIATE_VARIANTS)
    def test_a_jump_after_a_flat_history_keeps_the_loss_small(self, model):
        past, future = build_batch(model)
        assert model(1 + past.double() * 1e-9, future + 1e6).loss < 100

    @parametrize_model(DEFAULT_VARIANTS)
    def test_an_invalid_series_is_named(self, model):
        for values, problem in (([np.nan] * 5, "no value"), ([], "no value"), ([1, np.inf, 2], "an infinite value")):
            with pytest.raises(ValueError, match=f"Series 1 has {problem}"):
                model.forecast([wave(20), values, wave(20)], 5)
            # `forward` reads no value on an accelerator.
            if values and DEVICE == "cpu":
                with pytest.raises(ValueError, match=f"Series 1 has {problem}"):
                    model(torch.tensor([[0.0] * len(values), values])[..., None])


@parametrize_model(QUANTILE_VARIANTS)
class TestQuantiles:
    def test_they_are_ordered_and_labelled(self, model):
        result = model.forecast(np.random.default_rng(0).normal(size=(8, 50)), 50)
        assert result.quantile_levels == list(model.config.quantile_levels)
        assert (np.diff(result.quantiles) >= 0).all()
        assert (result.point == result.quantiles[..., result.quantile_levels.index(0.5)]).all()
        assert (result.mean != result.point).any()
        assert (model(build_batch(model)[0]).quantiles.diff() >= 0).all()

    def test_levels_between_are_interpolated_and_others_refused(self, model):
        native, levels = model.forecast([wave(50)], 50).quantiles, model.config.quantile_levels
        requested_levels = [0.25 * levels[0] + 0.75 * levels[1], levels[-1]]
        result = model.forecast([wave(50)], 50, quantile_levels=requested_levels)
        assert result.quantile_levels == pytest.approx(requested_levels)
        assert_close(result.quantiles, np.stack([0.25 * native[..., 0] + 0.75 * native[..., 1], native[..., -1]], -1))
        with pytest.raises(ValueError, match=r"0\.999 is outside"):
            model.forecast([wave(50)], 5, quantile_levels=[0.25, 0.999])


@parametrize_model(DEFAULT_VARIANTS)
class TestArguments:
    def test_inputs_are_not_changed(self, model):
        series = [wave(length) for length in (20, 30, 40, 50, 60)]
        series[0][3] = np.nan
        original = copy.deepcopy(series)
        series[1].flags.writeable = False
        assert isinstance(model, ForecastModel)
        assert len(model.forecast(series, 5).point) == 5
        np.testing.assert_equal(series, original)

    def test_context_length_limits_the_history(self, model):
        values = wave(600)
        assert_close(compute_outputs(model, [values], context_length=30), compute_outputs(model, [values[-30:]]))
        assert_close(*compute_outputs(model, [values, values[-model.config.context_length :]]))

    def test_batch_size_limits_the_series_in_a_forward_pass(self, model):
        completed_counts = []
        arguments = wave(140), np.arange(8) * 20, np.arange(7), [20] * 7, 5
        model.forecast_at(*arguments, progress=completed_counts.append, batch_size=3)
        assert completed_counts == [3, 3, 1]

    def test_training_mode_changes_nothing_and_is_kept(self, model):
        expected = compute_outputs(model, [wave(50)])
        assert_close(compute_outputs(model.train(), [wave(50)]), expected)
        assert all(module.training for module in model.modules())

    def test_forward_accepts_the_standard_keywords_of_transformers(self, model):
        past, future = build_batch(model)
        output = model(past, future, output_hidden_states=True)
        assert output.hidden_states
        assert model(past).hidden_states is None
        torch.testing.assert_close(model(past, future, return_dict=False), output.to_tuple()[:-1])
        with pytest.raises(ValueError, match="output_attentions"):
            model(past, output_attentions=True)

    def test_an_embedding_depends_on_the_shape_of_its_series_alone(self, model):
        series = [wave(50), wave(21, 1), 1e6 + 1e3 * wave(50), np.arange(50.0) ** 4, wave(49), wave(23)]
        embeddings = model.embed(series)
        assert embeddings.shape == (6, getattr(model.config, "hidden_size", model.config.context_length))
        assert_close(embeddings, np.concatenate([model.embed([values]) for values in series]))
        assert_close(embeddings[2], embeddings[0])
        assert np.abs(embeddings[3] - embeddings[0]).max() > 1e-3
