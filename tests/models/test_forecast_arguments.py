"""Validation and conversion of the arguments of `forecast`, `forecast_at` and `predict`."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch

from hf_tsfm.models import ForecastRequest
from tests.tiny import assert_close, tiny_model, wave


@pytest.fixture(scope="module")
def model():
    return tiny_model("timesfm")


@pytest.mark.parametrize(
    ("series", "options", "message"),
    [
        ([], {}, "no series"),
        (None, {}, "a list of series or an array, not None"),
        (np.float64(3), {}, "a list of series or an array"),
        ([[1, 2], pd.Series(pd.date_range("2024", periods=3))], {}, "Series 1 does not hold real numbers"),
        (torch.tensor([1j, 2]), {}, "Series 0 does not hold real numbers"),
        ([[1, 2], ["a", "b"]], {}, "Series 1 does not hold numbers"),
        ([np.ones((5, 2)), np.ones((5, 3))], {}, "Series 1 has shape"),
        ([np.ones((5, 2)), [[1, np.nan]]], {}, r"Series 1 \(channel 1\) has no value"),
        (pd.DataFrame({"y": [1.0, 2.0]}), {}, r"hf_tsfm\.forecast"),
        ([[1, 2]], {"horizon": 0}, "horizon must be a whole number"),
        ([[1, 2]], {"horizon": 2.5}, "horizon must be a whole number"),
        ([[1, 2]], {"horizon": 10**9}, "at most 100,000"),
        ([[1, 2]], {"context_length": -1}, "context_length must be"),
        ([[1, 2]], {"quantile_levels": []}, "quantile_levels must be"),
        ([[1, 2]], {"quantile_levels": 0.5}, "quantile_levels must be"),
        ([[1, 2]], {"non_negative": "maybe"}, "auto, yes or no"),
    ],
)
def test_bad_arguments_are_named(model, series, options, message):
    with pytest.raises(ValueError, match=message):
        model.forecast(series, **options)


def test_every_representation_of_one_series_agrees(model):
    values = [3, 1, np.nan, 4, 1, 5]
    expected = model.forecast([np.array(values)], 5).point
    with_none = [3, 1, None, 4, 1, 5]
    masked = np.ma.masked_equal([3, 1, -1, 4, 1, 5], -1)
    for representation in (values, [with_none], torch.tensor(values), [pd.Series(with_none, dtype="Int64")], [masked]):
        assert_close(model.forecast(representation, 5).point, expected)


@pytest.mark.parametrize(
    "representation",
    [pd.Series([None, 1, 0, 1], dtype="Int64"), [None, Decimal(1), 0, 1], [np.True_, False, True], iter([1, 0, 1])],
)
def test_a_bare_series_may_start_with_any_kind_of_number(model, representation):
    assert_close(model.forecast(representation, 5).point, model.forecast([[1.0, 0.0, 1.0]], 5).point)


@pytest.mark.parametrize(
    ("offsets", "series", "cutoffs", "message"),
    [
        ([0, 10, 20], [0], [11], "Series 0 does not reach its cutoff"),
        ([0, 10, 25], [1], [15], "offsets must be non-decreasing"),
        ([0, 10, 20], [2], [5], "indices from 0 to 1"),
        ([0, 10, 20], [0], [5.5], "cutoffs must be a list of integers"),
    ],
)
def test_a_cutoff_never_reads_beyond_its_series(model, offsets, series, cutoffs, message):
    with pytest.raises(ValueError, match=message):
        model.forecast_at(wave(20), offsets, series, cutoffs, 5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"roles": [0, 3]}, "roles must hold indices from 0 to 2, not 3"),
        ({"roles": [0]}, r"roles must have shape \(2,\)"),
        ({"roles": [1, 2]}, "Series 0 has no target row"),
        ({"roles": [0, 2]}, "takes none in context"),
        ({"is_categorical": [True, False]}, "marks row 0, a target"),
        ({"group_offsets": [0, 3]}, "group_offsets must be non-decreasing and between 0 and 2"),
        ({"groups": [1]}, "groups must hold indices from 0 to 0, not 1"),
        ({"cutoffs": [5, 6]}, "cutoffs has 2 entries for 1 series"),
        ({"encoding_ends": [6]}, r"encoding_ends must have an entry from 0 to each of \[5\], not \[6\]"),
        ({"batch_size": 0}, "batch_size must be a whole number"),
    ],
)
def test_an_invalid_request_is_refused(model, overrides, message):
    arguments = {"offsets": [0, 10, 20], "group_offsets": [0, 2], "groups": [0], "cutoffs": [5]} | overrides
    with pytest.raises(ValueError, match=message):
        model.predict(ForecastRequest(values=wave(20), horizon=3, **arguments))


@pytest.mark.parametrize("name", ["dlinear", "chronos2"])
def test_no_cutoffs_give_an_empty_forecast(name):
    assert tiny_model(name).forecast_at(wave(20), [0, 20], [], [], 3).quantiles.shape == (0, 3, 5)


def test_an_infinite_covariate_is_refused_only_where_it_is_read():
    values = np.concatenate([wave(20), wave(19), [np.inf]])
    arguments = {"offsets": [0, 20, 40], "group_offsets": [0, 2], "groups": [0], "cutoffs": [15], "horizon": 5}
    model = tiny_model("chronos2")
    assert np.isfinite(model.predict(ForecastRequest(values=values, roles=[0, 1], **arguments)).point).all()
    with pytest.raises(ValueError, match=r"Series 0 \(channel 1\) has an infinite value"):
        model.predict(ForecastRequest(values=values, roles=[0, 2], **arguments))


def test_progress_counts_each_forecast_once(model):
    completed_counts = []
    model.forecast_at(
        wave(300).reshape(100, 3), [0, 40, 100], [0, 1, 1], [40, 13, 60], 5, progress=completed_counts.append
    )
    assert sum(completed_counts) == 3


def test_diverged_weights_are_an_error_not_a_forecast():
    model = tiny_model("cats")
    model.head.bias.data[3] = torch.nan
    with pytest.raises(ValueError, match="not finite"):
        model.forecast([wave(20)], 5)
