"""`hf_tsfm.forecast` and the pipeline: the result table, options and errors."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import pipeline

import hf_tsfm
from hf_tsfm.models import MAX_HORIZON
from hf_tsfm.utils.messages import TsfmWarning
from tests.tiny import tiny_model

QUANTILES = ["q0.1", "q0.5", "q0.9"]


def make_model(**settings):
    return tiny_model("patchtst", context_length=32, **settings)


@pytest.fixture
def wide():
    rng = np.random.default_rng(0)
    days = pd.date_range("2024-01-01", periods=42)
    return pd.DataFrame({"date": days, "tea": rng.normal(50, 5, 42), "cake": rng.normal(-3, 2, 42)})


@pytest.fixture
def long(wide):
    return wide.melt("date", var_name="product", value_name="y")


def test_seasonal_naive_repeats_the_last_week_on_the_coming_dates(wide):
    result = hf_tsfm.forecast(wide, horizon=9, model="seasonal-naive")
    assert list(result) == ["id", "target", "timestamp", "forecast", *QUANTILES]
    assert result["id"].eq("").all()
    assert list(result["target"]) == ["tea"] * 9 + ["cake"] * 9
    assert list(result["timestamp"]) == list(pd.date_range("2024-02-12", periods=9)) * 2
    expected = [np.resize(wide[column].tail(7), 9) for column in ("tea", "cake")]
    np.testing.assert_allclose(result["forecast"], np.concatenate(expected))


def test_the_table_holds_what_the_model_gives_for_arrays(wide):
    model = make_model()
    arrays = model.forecast([wide["tea"].to_numpy(), wide["cake"].to_numpy()], 11, [0.1, 0.5, 0.9])
    result = hf_tsfm.forecast(wide, horizon=11, model=model)
    np.testing.assert_allclose(result["forecast"], arrays.point.ravel(), atol=1e-4)
    np.testing.assert_allclose(result[QUANTILES], arrays.quantiles.reshape(-1, 3), atol=1e-4)


def test_long_and_wide_tables_agree(wide, long):
    from_wide = hf_tsfm.forecast(wide, horizon=5, model=make_model()).set_index(["target", "timestamp"]).sort_index()
    from_long = hf_tsfm.forecast(long, horizon=5, model=make_model()).set_index(["id", "timestamp"]).sort_index()
    assert list(from_wide.index) == list(from_long.index)
    np.testing.assert_allclose(from_wide[QUANTILES], from_long[QUANTILES], atol=1e-4)


def test_the_pipeline_gives_the_same_table_from_every_kind_of_input(long, tmp_path):
    model, path = make_model(), tmp_path / "sales.parquet"
    long.to_parquet(path)
    pipe = pipeline("time-series-forecasting", model=model)
    expected = hf_tsfm.forecast(long, horizon=5, model=model, quantile_levels=[0.3])
    for table in (long, path, str(path), pa.Table.from_pandas(long)):
        pd.testing.assert_frame_equal(pipe(table, horizon=5, quantile_levels=[0.3]), expected)


def test_the_pipeline_remembers_the_arguments_it_was_built_with(long):
    pipe = pipeline("time-series-forecasting", model=make_model(), horizon=3)
    assert len(pipe(long)) == 6
    assert len(pipe(long, horizon=4)) == 8


def test_the_pipeline_takes_a_precision_for_plain_series_too():
    model, series = make_model(), np.sin(np.arange(80))[None]
    quantized = pipeline("time-series-forecasting", model=model, precision="int8")(series, 5).point
    assert not np.array_equal(quantized, model.forecast(series, 5).point)
    np.testing.assert_array_equal(quantized, model.set_precision("int8").forecast(series, 5).point)


def test_the_pipeline_gives_running_totals():
    pipe = pipeline("time-series-forecasting", model=hf_tsfm.load("naive"))
    table = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=20), "y": np.resize([3.0, 5], 20)})
    assert list(pipe(table, horizon=3, cumulative=True)["forecast"]) == pytest.approx([5, 10, 15])


def test_the_pipeline_uses_covariates_and_the_future_table():
    days, promotion = pd.date_range("2024-01-01", periods=83), np.random.default_rng(0).integers(2, size=80)
    table = pd.DataFrame({"date": days[:80], "y": 10 + 20 * promotion, "promotion": promotion})
    pipe = pipeline("time-series-forecasting", model=hf_tsfm.load("naive"), covariates="promotion")
    result = pipe(table, horizon=3, future=pd.DataFrame({"date": days[80:], "promotion": [0, 1, 0]}))
    assert list(result["forecast"]) == pytest.approx([10, 30, 10], abs=0.1)


@pytest.mark.parametrize(("name", "value"), [("cumulative", True), ("hierarchy", [[]]), ("freq", "D"), ("horizn", 3)])
def test_the_pipeline_names_a_parameter_that_arrays_do_not_take(name, value):
    pipe = pipeline("time-series-forecasting", model=hf_tsfm.load("naive"))
    with pytest.raises(ValueError, match=f"{name} is not a parameter for arrays, which take horizon, .* pass a table"):
        pipe([[1, 2, 3]], **{name: value})


def test_missing_values_keep_their_step_on_the_shared_grid():
    table = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=21), "a": np.arange(21.0) % 7})
    table["b"] = table["a"] + 10
    table.loc[17, "a"] = table.loc[20, "b"] = table.loc[15, "b"] = np.nan
    result = hf_tsfm.forecast(table, horizon=7, model="seasonal-naive")
    assert list(result["timestamp"]) == list(pd.date_range("2024-01-22", periods=7)) * 2
    np.testing.assert_allclose(result["forecast"], [*range(7), *range(10, 17)])


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(3, 20)), min_size=1, max_size=4), st.integers(1, 9))
def test_each_series_continues_from_its_own_end(spans, horizon):
    start = pd.Timestamp("2024-01-01")
    rows = [
        (f"s{index}", start + pd.Timedelta(days=first + step), 100.0 * index + step)
        for index, (first, length) in enumerate(spans)
        for step in range(length)
    ]
    table = pd.DataFrame(rows, columns=["shop", "date", "y"])
    result = hf_tsfm.forecast(table, horizon=horizon, model="naive", id_column="shop", freq="D")
    for shop, history in table.groupby("shop"):
        rows = result[result["id"] == shop]
        assert list(rows["timestamp"]) == list(pd.date_range(history["date"].iloc[-1], periods=horizon + 1)[1:])
        np.testing.assert_allclose(rows["forecast"], history["y"].iloc[-1])


def test_several_id_columns_are_joined_and_kept(long):
    table = pd.concat([long.assign(forecast="north"), long.assign(forecast="south")])
    result = hf_tsfm.forecast(table, horizon=1, model="naive", id_column=["forecast", "product"])
    assert sorted(result["id"]) == ["north/cake", "north/tea", "south/cake", "south/tea"]
    assert list(result["forecast_id"] + "/" + result["product"]) == list(result["id"])


def test_quantile_columns_follow_the_levels_that_are_requested(wide):
    model = make_model()
    result = hf_tsfm.forecast(wide, horizon=4, model=model, quantile_levels=[0.7, 0.25], target="tea")
    assert list(result)[-3:] == ["forecast", "q0.25", "q0.7"]
    expected = model.forecast([wide["tea"].to_numpy()], 4, [0.25, 0.7]).quantiles[0]
    np.testing.assert_allclose(result[["q0.25", "q0.7"]], expected, atol=1e-4)


def test_default_levels_narrow_to_those_a_model_has(wide):
    result = hf_tsfm.forecast(wide, horizon=2, model=make_model(quantile_levels=[0.25, 0.5, 0.75]))
    assert list(result)[-3:] == ["q0.25", "q0.5", "q0.75"]


def test_a_point_model_has_no_quantile_columns_and_refuses_levels(wide):
    model = make_model(quantile_levels=None)
    assert list(hf_tsfm.forecast(wide, horizon=2, model=model)) == ["id", "target", "timestamp", "forecast"]
    with pytest.raises(ValueError, match="point"):
        hf_tsfm.forecast(wide, horizon=2, model=model, quantile_levels=[0.1, 0.9])


def test_point_chooses_the_mean(wide):
    model = make_model()
    arrays = model.forecast([wide["cake"].to_numpy()], 4)
    assert not np.allclose(arrays.mean, arrays.point, atol=1e-3)
    result = hf_tsfm.forecast(wide, horizon=4, model=model, target="cake", point="mean")
    np.testing.assert_allclose(result["forecast"], arrays.mean[0], atol=1e-4)


def test_the_default_point_is_the_mean_where_the_context_is_at_least_half_zeros():
    model, values = make_model(), np.random.default_rng(0).uniform(1, 9, (3, 64))
    values[0, ::2] = values[1, 2:-2:2] = values[2, :40] = 0
    expected = model.forecast(values, 4)
    assert not np.allclose(expected.mean, expected.point, atol=1e-3)
    table = pd.DataFrame(values.T, columns=["half", "under_half", "zeros_before_context"])
    result = hf_tsfm.forecast(table, 4, model)
    np.testing.assert_allclose(result["forecast"], [*expected.mean[0], *expected.point[1:].ravel()], atol=1e-4)
    np.testing.assert_allclose(hf_tsfm.forecast(table, 4, model, point="median")["forecast"], result["q0.5"])


@pytest.mark.parametrize(("choice", "clamped"), [("auto", ["counts"]), ("yes", ["counts", "signed"]), ("no", [])])
def test_non_negative_clamps_quantiles_at_zero(choice, clamped):
    table = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=20), "counts": [9.0, 0] * 10})
    table["signed"] = table["counts"] - 1
    lowest = hf_tsfm.forecast(table, horizon=3, model="naive", non_negative=choice).groupby("target")["q0.1"].min()
    assert list(lowest.index[lowest >= 0]) == clamped


def test_context_length_hides_earlier_rows(wide):
    model = make_model()
    limited = hf_tsfm.forecast(wide, horizon=4, model=model, context_length=16)
    pd.testing.assert_frame_equal(limited, hf_tsfm.forecast(wide.tail(16), horizon=4, model=model), atol=1e-4)
    assert not np.allclose(limited["forecast"], hf_tsfm.forecast(wide, horizon=4, model=model)["forecast"])


def test_a_series_with_no_value_is_named_or_skipped(long):
    long.loc[long["product"] == "cake", "y"] = np.nan
    with pytest.raises(ValueError, match=r"'cake' \(y\) has no value.*on_error"):
        hf_tsfm.forecast(long, horizon=2, model=make_model())
    with pytest.warns(TsfmWarning, match="Skipped 1 series: 'cake'"):
        result = hf_tsfm.forecast(long, horizon=2, model=make_model(), on_error="skip")
    pd.testing.assert_frame_equal(result, hf_tsfm.forecast(long.dropna(), 2, make_model(), id_column="product"))


def test_a_series_that_would_overflow_can_be_skipped(wide):
    wide.loc[0, "tea"] = 1e200
    with pytest.raises(ValueError, match=r"'tea' has an infinite value, or one beyond"):
        hf_tsfm.forecast(wide, horizon=2, model=make_model())
    with pytest.warns(TsfmWarning, match="Skipped 1 series: 'tea'"):
        assert set(hf_tsfm.forecast(wide, horizon=2, model=make_model(), on_error="skip")["target"]) == {"cake"}


def test_precision_reaches_the_model_and_does_not_change_the_callers_model(wide):
    model = tiny_model("timesfm")
    exact, rounded = (hf_tsfm.forecast(wide, 4, model, precision=each)["forecast"] for each in ("fp32", "int8"))
    assert 0 < (exact - rounded).abs().max() < 0.5
    assert model.precision == "fp32"


def test_a_multichannel_model_sees_the_targets_of_an_id_together(wide):
    model = make_model(num_input_channels=2)
    wide.loc[:19, "cake"] = np.nan
    shops = [wide.assign(shop="a"), wide.assign(shop="b", tea=wide["tea"] * 2).head(30)]
    result = hf_tsfm.forecast(pd.concat(shops), horizon=3, model=model)
    expected = model.forecast([shop[["tea", "cake"]].to_numpy() for shop in shops], 3).point
    np.testing.assert_allclose(result["forecast"], expected.swapaxes(1, 2).ravel(), atol=1e-4)
    with pytest.raises(ValueError, match=r"2 columns together, but the table has 1 \(tea\)"):
        hf_tsfm.forecast(wide, horizon=3, model=model, target="tea")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"horizon": 0}, "horizon must be a whole number"),
        ({"horizon": 2.5}, "horizon must be a whole number"),
        ({"horizon": MAX_HORIZON + 1}, f"horizon must be at most {MAX_HORIZON:,}"),
        ({"quantile": 0.5}, "Did you mean 'quantile_levels'"),
        ({"quantile_levels": 1.5}, "1.5"),
        ({"multivariate": True}, "multivariate=True needs a model that forecasts targets jointly"),
        ({"past_covariates": "cake"}, r"cannot use past_covariates \(cake\)"),
        ({"static_covariates": "cake"}, "static_covariates names 'cake', which changes within the table"),
        ({"device": "abacus"}, "abacus"),
        ({"plot": "picture.doc"}, r"\.png"),
    ],
)
def test_bad_arguments_are_refused(wide, arguments, message):
    with pytest.raises(ValueError, match=message):
        hf_tsfm.forecast(wide, model=make_model(), **arguments)


def test_an_oversized_result_is_refused_before_the_model_is_loaded():
    count = 1_000_000_000 // (5 * MAX_HORIZON) + 1
    table = pd.DataFrame({"shop": np.arange(count).repeat(3), "year": [2020, 2021, 2022] * count, "y": 1.0})
    with pytest.raises(ValueError, match="the limit is 1,000,000,000"):
        hf_tsfm.forecast(table, horizon=MAX_HORIZON, model="./no-such-model", id_column="shop")


def test_a_result_too_long_for_a_sheet_is_refused_before_the_model_is_loaded(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(9, 11))).add_prefix("s")
    with pytest.raises(ValueError, match="1,100,000 rows do not fit in a sheet"):
        hf_tsfm.forecast(table, horizon=100_000, model="./no-such-model", output=tmp_path / "out.xlsx")


def test_the_input_is_not_changed(long):
    before = long.copy()
    hf_tsfm.forecast(long, horizon=3, model="naive")
    pd.testing.assert_frame_equal(long, before)
