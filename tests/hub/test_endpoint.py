"""The endpoint handler's responses, errors and limits."""

import json
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hf_tsfm
from hf_tsfm.hub.endpoint import EndpointHandler
from hf_tsfm.hub.request import TableParameters
from tests.tiny import assert_close, tiny_model, wave

MODEL = tiny_model("timesfm")
HANDLER = EndpointHandler(MODEL)
DAYS = pd.date_range("2024-01-01", periods=67).strftime("%Y-%m-%d")
RECORDS = [
    {"date": day, "shop": shop, "y": None if step == 9 else value, "price": 1 + step % 3}
    for shop in ("007", "b")
    for step, (day, value) in enumerate(zip(DAYS[:60], wave(60, len(shop)).tolist(), strict=True))
]
FUTURE = [{"date": day, "price": 2} for day in DAYS[60:]]
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats(-1e300, 1e300) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["date", "y", ""]), inner),
    max_leaves=6,
)


def call_handler(inputs, **parameters):
    """Return the response after a round trip through strict JSON."""
    return json.loads(json.dumps(HANDLER({"inputs": inputs, "parameters": parameters}), allow_nan=False))


def test_series_with_nulls_get_the_models_forecasts():
    series = [wave(50), wave(20, 1)]
    series[0][[3, -1]] = np.nan
    inputs = [np.where(np.isnan(values), None, values).tolist() for values in series]
    response, expected = call_handler(inputs, horizon=20, quantile_levels=[0.2]), MODEL.forecast(series, 20, [0.2])
    assert response["quantile_levels"] == [0.2]
    for name in ("point", "mean", "quantiles"):
        assert_close(response[name], getattr(expected, name))


def test_flat_list_is_a_batch_of_one_series():
    expected = MODEL.forecast([[np.nan, 5, 7, 6]], 24).point
    assert_close(call_handler([None, 5, 7, 6], horizon=None)["point"], expected)
    assert_close(HANDLER({"instances": [None, 5, 7, 6], "options": {"use_cache": False}})["point"], expected)


@pytest.mark.parametrize(
    "parameters",
    [{}, {"future": FUTURE}, {"calibrate": True, "target": "y"}, {"cumulative": True, "target": "y"}],
    ids=range(4),
)
def test_records_get_the_forecast_of_their_table(parameters):
    response = call_handler(RECORDS, horizon=3, **parameters)
    options = {name: pd.DataFrame(value) if name == "future" else value for name, value in parameters.items()}
    expected = hf_tsfm.forecast(pd.DataFrame(RECORDS), 3, MODEL, **options).astype({"timestamp": str})
    assert (response[0]["id"], response[0]["timestamp"]) == ("007", "2024-03-01")
    actual = pd.DataFrame(response).drop(columns="warnings", errors="ignore")
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False)


@pytest.mark.parametrize(
    ("parameters", "baseline_parameters"),
    [
        ({"target": "y", "past_covariates": ["price"]}, {"target": "y"}),
        ({"target": ["y", "price"], "multivariate": True}, {"target": ["y", "price"]}),
    ],
    ids=["past_covariates", "multivariate"],
)
def test_related_columns_reach_a_model_that_takes_groups(parameters, baseline_parameters):
    model, table = tiny_model("timesfmx"), pd.DataFrame(RECORDS)
    response = EndpointHandler(model)({"inputs": RECORDS, "parameters": {"horizon": 3, **parameters}})
    actual = [record["forecast"] for record in response]
    assert_close(actual, hf_tsfm.forecast(table, 3, model, **parameters)["forecast"])
    assert np.abs(actual - hf_tsfm.forecast(table, 3, model, **baseline_parameters)["forecast"]).max() > 1e-3


def test_hierarchy_adds_the_totals():
    response = call_handler(RECORDS, horizon=3, target="y", hierarchy=[[]])
    expected = hf_tsfm.forecast(pd.DataFrame(RECORDS), 3, MODEL, target="y", hierarchy=[[]])
    assert [record["level"] for record in response] == list(expected["level"]) and len(response) == 9
    assert_close([record["forecast"] for record in response], expected["forecast"])


def test_warnings_reach_every_request_that_causes_them_and_no_other():
    records = RECORDS + [{"date": day, "shop": "closed", "y": None} for day in DAYS[:60]]
    for _ in range(2):
        first, *others = call_handler(records, horizon=2, on_error="skip", target="y")
        assert any("closed" in message for message in first["warnings"]) and len(others) == 3
    assert "warnings" not in call_handler(RECORDS, horizon=2, target="y")[0]


@pytest.mark.parametrize(
    ("inputs", "parameters", "message"),
    [
        ([], {}, '"inputs" must be'),
        ("config.json", {}, '"inputs" must be'),
        ([1, "2"], {}, "inputs[1] must be a valid number, not '2'"),
        ([True, False], {}, "inputs[0] must be a valid number, not True"),
        ([[1], 2], {}, "inputs[1] must be a valid list, not 2"),
        ([1, 10**400], {}, "inputs[1] must be a valid number"),
        ([[1], []], {}, "Series 1"),
        ([[None, None]], {}, "Series 0"),
        ([1, 2], {"horizon": "3"}, "parameters.horizon must be a valid integer, not '3'"),
        ([1, 2], {"horizn": 3}, "Did you mean 'horizon'"),
        ([1, 2], {"prediction_length": 3}, "Did you mean 'horizon'"),
        ([1, 2], {"context_length": 10**19}, "parameters.context_length must be less than"),
        ([1, 2], {"quantile_levels": [0.999]}, "0.999"),
        ([1, 2], {"cumulative": True}, "parameters.cumulative applies only to a table"),
        ([1, 2], {"hierarchy": [[]]}, "parameters.hierarchy applies only to a table"),
        ([1, 2], {"freq": "D"}, "parameters.freq applies only to a table"),
        (RECORDS, {"cumulative": "false"}, "parameters.cumulative must be a valid boolean, not 'false'"),
        (RECORDS, {"hierarchy": [["date"]]}, "hierarchy names 'date', which is the time column"),
        ([*RECORDS, 5], {}, "inputs[120] must be a valid dictionary, not 5"),
        ([{"y": [1, 2]}], {}, "inputs[0].y must be a string"),
        ([{"y": 1}, {"y": 12345678901234567890}], {}, "at most 64 bits, a boolean or null, not 12345678901234567890"),
        (RECORDS, {"season_length": 10**19}, "parameters.season_length must be"),
        (RECORDS, {"date_format": "%Y-%m-%m"}, "date_format"),
        *[(RECORDS, {"freq": f"{10**digits}{unit}"}, "freq") for digits in (12, 30) for unit in ("D", "MS", "h")],
        (RECORDS, {"target": "sold"}, "'sold'"),
        (RECORDS, {"future": "future.csv"}, "parameters.future must be a valid list"),
        *[(RECORDS, {name: "x"}, "no field") for name in ("model", "output", "plot", "device", "precision")],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_is_rejected_with_its_cause(inputs, parameters, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call_handler(inputs, **parameters)


@pytest.mark.parametrize(
    ("inputs", "parameters", "limit"),
    [
        ([1] * 1_000_001, {}, "1,000,000"),
        ([[1]] * 1001, {}, "1,000"),
        ([[[1] * 1001]], {}, "1,000"),
        ([1], {"horizon": 1001}, "1000"),
        ([1] + [None] * 990, {}, "1,000"),
        ([[1]] * 101, {"horizon": 1000}, "100,000"),
        ([1], {"quantile_levels": np.linspace(0.1, 0.9, 22).tolist()}, "21"),
        ([{f"c{index}": 1} for index in range(1001)], {}, "1,000,000"),
        ([{"date": f"{year}-01-01 00:00:00", "y": 1} for year in (2023, 2024)], {"freq": "s"}, "5,000,000"),
        ([record | {"shop": "x" * 501} for record in RECORDS[:9]], {"id_column": "shop"}, "is 500"),
        ([{"y" * 501: value} for value in (1, 5, 3)], {}, "is 500"),
        (RECORDS, {"horizon": 1000, "hierarchy": [["shop"]] * 50}, "100,000"),
    ],
    ids=range(12),
)
def test_oversized_request_is_rejected_before_the_model_runs(monkeypatch, inputs, parameters, limit):
    monkeypatch.setattr(type(MODEL), "predict", None)
    with pytest.raises(ValueError, match=limit):
        call_handler(inputs, **parameters)


@given(inputs=JSON_VALUES)
def test_any_inputs_give_a_forecast_or_a_value_error(inputs):
    with suppress(ValueError):
        assert HANDLER({"inputs": inputs})


@pytest.mark.parametrize("inputs", [[1, 2, 3], RECORDS[:20]], ids=["series", "records"])
def test_any_parameter_gives_a_forecast_or_a_value_error(inputs):
    for name in TableParameters.model_fields:
        for value in (True, -1.5, 2**63 - 1, 2**63, "", [[]], {"a": None}):
            with suppress(ValueError):
                assert HANDLER({"inputs": inputs, "parameters": {name: value}})


def test_documented_requests_succeed():
    page = Path(hf_tsfm.__file__).parents[1].joinpath("docs/deploying.md").read_text(encoding="utf-8")
    series_response, table_response = map(HANDLER, map(json.loads, re.findall(r"```json\n(.*?)```", page, re.DOTALL)))
    assert np.shape(series_response["quantiles"]) == (2, 3, 2) and len(table_response) == 3
