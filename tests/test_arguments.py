"""The boolean and NumPy scalar arguments of the public functions."""

from inspect import isfunction, signature

import numpy as np
import pandas as pd
import pytest
from transformers import pipeline

import hf_tsfm

TABLE = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=40), "shop": "a", "y": np.arange(40.0) % 7})
REQUIRED_ARGUMENTS = {
    "table": TABLE,
    "frame": None,
    "dataset": None,
    "folder": "input",
    "output": "output",
    "output_dir": "output",
    "model": "naive",
    "repo_id": "account/name",
}
BOOLEAN_PARAMETERS = [
    (function_name, name)
    for function_name in hf_tsfm.__all__
    if isfunction(function := getattr(hf_tsfm, function_name))
    for name, parameter in signature(function).parameters.items()
    if parameter.annotation in (bool, bool | None)
]


@pytest.mark.parametrize("value", ["false", 1, [False]])
@pytest.mark.parametrize(("function_name", "name"), BOOLEAN_PARAMETERS)
def test_a_boolean_parameter_refuses_other_types_before_any_work(monkeypatch, tmp_path, function_name, name, value):
    monkeypatch.chdir(tmp_path)
    function = getattr(hf_tsfm, function_name)
    parameters = signature(function).parameters.values()
    required_names = [each.name for each in parameters if each.default is each.empty and each.kind != each.VAR_KEYWORD]
    with pytest.raises(ValueError, match=f"^{name} must be .*, not ") as raised:
        function(**{key: REQUIRED_ARGUMENTS[key] for key in required_names}, **{name: value})
    assert repr(value) in str(raised.value) and not list(tmp_path.iterdir())


def test_the_pipeline_refuses_a_string_for_a_boolean():
    with pytest.raises(ValueError, match="cumulative must be True or False, not 'false'"):
        pipeline("time-series-forecasting", model=hf_tsfm.load("naive"))(TABLE, cumulative="false")


def test_a_numpy_boolean_is_accepted():
    expected = hf_tsfm.forecast(TABLE, 2, "naive", cumulative=True)
    pd.testing.assert_frame_equal(hf_tsfm.forecast(TABLE, 2, "naive", cumulative=np.True_), expected)


def test_numpy_scalars_reach_the_manifest_of_a_directory(tmp_path):
    (tmp_path / "input").mkdir()
    TABLE.to_parquet(tmp_path / "input" / "rows.parquet")
    arguments = {"horizon": np.int64(2), "model": "naive", "calibrate": np.False_, "id_column": "shop"}
    hf_tsfm.forecast_folder(tmp_path / "input", tmp_path / "output", **arguments)
    assert list(pd.read_parquet(tmp_path / "output")["forecast"]) == [4, 4]
