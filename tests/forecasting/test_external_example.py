"""The ETS and Theta example of docs/forecasting.md, run as it is written."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hf_tsfm


@pytest.mark.slow
def test_ets_theta_and_their_ensemble_beat_seasonal_naive_on_a_noisy_season(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "forecasting.md").read_text(encoding="utf-8")
    (code,) = (block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "statsmodels" in block)
    sales = 50 + np.resize([0.0, 2, 3, 3, 5, 9, -4], 140) + np.random.default_rng(0).normal(size=140)
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"date": pd.date_range("2024", periods=140), "y": sales}).to_csv("sales.csv", index=False)
    names = {"hf_tsfm": hf_tsfm}
    exec(code, names)

    forecasts = names["result"].forecasts
    errors = (forecasts["forecast"] - forecasts["actual"]).abs().groupby(forecasts["model"]).mean()
    baseline_error = np.mean([np.abs(sales[end : end + 14] - np.tile(sales[end - 7 : end], 2)) for end in (112, 126)])
    assert (errors[["ETS", "Theta", "mean of three"]] < baseline_error).all()
    expected = names["predict_ets"]([sales[:-14]], 14, [0.1, 0.9])[0]
    np.testing.assert_allclose(forecasts.loc[forecasts["model"] == "ETS", ["q0.1", "q0.9"]].tail(14), expected)
