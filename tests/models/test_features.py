"""Covariates on arrays, for the models that are fitted with them: Autoformer, FEDformer and TFT."""

import numpy as np
import pytest
import torch

from tests.tiny import assert_close, tiny_model, wave

TFT = {"num_features": 2, "num_past_features": 1, "num_static_features": 2, "num_categories": [0, 0, 0, 0, 3]}
SETTINGS = {"autoformer": {"num_features": 2}, "fedformer": {"num_features": 2}, "tft": TFT}


@pytest.fixture(params=SETTINGS)
def model(request):
    return tiny_model(request.param, **SETTINGS[request.param])


def make_inputs(model, lengths, steps=48):
    known, past_only, static = model.config.feature_counts
    random = np.random.default_rng(0)
    return {
        "series": [wave(length, length) for length in lengths],
        "past_features": [random.normal(size=(length, known + past_only)) for length in lengths],
        "future_features": random.normal(size=(len(lengths), steps, known)),
        "static_features": random.integers(3, size=(len(lengths), static)),
    }


def forecast_point(model, inputs, horizon=40, **overrides):
    return model.forecast(**(inputs | overrides), horizon=horizon, non_negative="no").point


def test_each_series_gets_its_own_features_and_each_kind_counts(model):
    inputs = make_inputs(model, [5, 150, 60])
    together = forecast_point(model, inputs)
    for index in range(3):
        assert_close(
            forecast_point(model, {name: part[index : index + 1] for name, part in inputs.items()})[0], together[index]
        )
    for name in list(inputs)[1 : 3 + (model.config.feature_counts[2] > 0)]:
        assert np.abs(forecast_point(model, inputs, **{name: None}) - together).max() > 1e-3, name


def test_forward_agrees_and_channels_share_their_series_features(model):
    inputs = make_inputs(model, [150, 150])
    tensors = {name: torch.tensor(np.array(part)) for name, part in inputs.items()}
    table = torch.stack([tensors.pop("series"), torch.randn(2, 150)], dim=-1)
    actual = model(table, **tensors).point.detach()
    assert_close(actual[..., 0], forecast_point(model, inputs, 16))
    assert_close(actual, forecast_point(model, inputs, 16, series=table))


def test_each_decoding_step_reads_the_features_of_its_own_steps(model):
    inputs = make_inputs(model, [60])
    first, later = np.split(forecast_point(model, inputs, 32), 2, axis=1)
    past = np.vstack([inputs["past_features"][0], np.full((16, inputs["past_features"][0].shape[1]), np.nan)])
    past[60:, :2] = inputs["future_features"][0, :16]
    moved = {"past_features": [past], "future_features": inputs["future_features"][:, 16:]}
    assert_close(forecast_point(model, inputs, 16, series=[np.append(inputs["series"][0], first)], **moved), later)


def test_features_before_the_history_do_not_count(model):
    inputs = make_inputs(model, [90])
    short = forecast_point(
        model, inputs, series=[inputs["series"][0][-30:]], past_features=[inputs["past_features"][0][-30:]]
    )
    assert_close(forecast_point(model, inputs, context_length=30), short)
    inputs["series"][0][:60] = np.nan
    assert_close(forecast_point(model, inputs), short)


def test_a_gap_before_the_cutoff_leaves_the_features_at_their_steps(model):
    inputs = make_inputs(model, [160], 10)
    past, inputs["series"][0][50:] = inputs["past_features"][0], np.nan
    past[50:, 2:] = np.nan
    ahead = [np.vstack([past[50:, :2], inputs["future_features"][0]])]
    early = {"series": [inputs["series"][0][:50]], "past_features": [past[:50]], "future_features": ahead}
    assert_close(forecast_point(model, inputs, 10), forecast_point(model, inputs, 120, **early)[:, 110:])


class TestTFT:
    def test_a_step_does_not_depend_on_later_features_nor_on_the_features_units(self):
        model = tiny_model("tft", **TFT)
        inputs = make_inputs(model, [60])
        expected = forecast_point(model, inputs, 16)
        assert_close(
            forecast_point(model, inputs, 5, future_features=inputs["future_features"][:, :5]), expected[:, :5]
        )
        moved = {name: 1e9 + 1e3 * np.array(inputs[name]) for name in ("past_features", "future_features")}
        assert_close(forecast_point(model, inputs, 16, **moved), expected)

    def test_its_variable_weights_sum_to_one(self):
        model = tiny_model("tft", **TFT).train()
        weights = model.variable_weights(torch.randn(4, 50, 5), torch.randn(4, 50, 3), torch.randn(4, 16, 2))
        assert [part.shape for part in weights] == [(4, 5, 96, 4), (4, 5, 16, 2), (4, 5, 2)]
        for part in weights:
            assert part.min() > 0
            assert_close(part.sum(-1), 1)

    @pytest.mark.parametrize("code", [3, -1, 0.5])
    def test_a_category_out_of_range_is_refused(self, code):
        with pytest.raises(ValueError, match="whole numbers from 0 to n"):
            tiny_model("tft", **TFT).forecast([wave(20)], static_features=[[0, code]])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"past_features": [np.ones((19, 3))]}, r"past_features\[0\] must have the shape \(20, 3\)"),
        ({"future_features": np.ones((1, 4, 2))}, r"future_features\[0\] must have the shape \(5, 2\)"),
        ({"future_features": np.ones((1, 5, 3))}, r"must have the shape \(5, 2\)"),
        ({"static_features": np.ones((2, 2))}, "each of the 1 series"),
        ({"static_features": [[np.inf, 0]]}, "infinite value"),
        ({"static_features": [["a", "b"]]}, "array of numbers"),
    ],
)
def test_features_that_do_not_fit_are_refused(overrides, message):
    with pytest.raises(ValueError, match=message):
        tiny_model("tft", **TFT).forecast([wave(20)], 5, **overrides)


@pytest.mark.parametrize("name", ["patchtst", "timesfm", "autoformer"])
def test_a_model_with_no_features_refuses_them(name):
    with pytest.raises(ValueError, match="takes no features"):
        tiny_model(name).forecast([wave(20)], static_features=[[1]])
    with pytest.raises(ValueError, match="takes no features"):
        tiny_model(name)(torch.randn(1, 20, 1), past_features=torch.randn(1, 20, 1))
