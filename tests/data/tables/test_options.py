"""Validation and normalization of the table options."""

from dataclasses import fields, replace
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
import torch

from hf_tsfm.data.tables import TableKeywords, TableOptions, read_panel


def test_typed_keywords_match_the_fields():
    assert set(TableKeywords.__annotations__) == {option.name for option in fields(TableOptions)}


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("id_column", None, None),
        ("id_column", [], ()),
        ("id_column", "store", ("store",)),
        ("target", pd.Index(["a", "b", "a"]), ("a", "b")),
        ("target", None, ()),
        ("na_values", -200, ("-200",)),
        ("freq", pd.offsets.Week(weekday=0), "W-MON"),
        ("timezone", ZoneInfo("Asia/Tokyo"), "Asia/Tokyo"),
        ("encoding", "Windows-1250", "cp1250"),
        ("delimiter", "\\t", "\t"),
        ("quantile_levels", [0.1 + 0.2, 0.3], (0.3,)),
        ("quantile_levels", "0.9, 0.1", (0.1, 0.9)),
        ("quantile_levels", np.float32([0.1]), (0.1,)),
        ("quantile_levels", [], ()),
        ("non_negative", False, "no"),
        ("season_length", np.int64(7), 7),
        ("device", torch.device("cpu"), "cpu"),
    ],
)
def test_values_are_normalized(name, value, expected):
    options = TableOptions.from_keywords(**{name: value})
    assert getattr(options, name) == expected
    assert replace(options) == options


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "sales"}, "no such column"),
        ({"covariates": "dates"}, "Did you mean 'date'"),
        ({"traget": "y"}, "Did you mean 'target'"),
        ({"prediction_length": 3}, "Did you mean 'horizon'"),
        ({"h": 3}, "Did you mean 'horizon'"),
        ({"fill": "last"}, "fill='last' .* 'missing' or 'zero'"),
        ({"season_length": 0}, "season_length=0 .* equal to 1"),
        ({"batch_size": True}, "batch_size=True .* whole number"),
        ({"context_length": 2.5}, "context_length=2.5"),
        ({"quantile_levels": [0.5, 1]}, r"quantile_levels=\[0.5, 1\] .* between 0 and 1"),
        ({"timezone": "Berlin"}, "timezone='Berlin' .* IANA"),
        ({"encoding": "rot13"}, "encoding='rot13'"),
        ({"delimiter": ";;"}, "delimiter=';;' .* one ASCII character"),
        ({"target": "y", "covariates": "y"}, "^Column 'y' is named in both target and covariates"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    table = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=5), "y": range(5)})
    with pytest.raises(ValueError, match=message):
        read_panel(table, TableOptions.from_keywords(**options))
