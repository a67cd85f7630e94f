"""Plots of forecasts."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import hf_tsfm
from hf_tsfm.utils.messages import TsfmWarning
from tests.forecasting.aggregation.tables import build_sales


@pytest.fixture
def saved_figures(monkeypatch):
    """The list of figures that have been saved."""
    figures, savefig = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda figure, path: (figures.append(figure), savefig(figure, path)))
    return figures


def make_table(names):
    wave = np.resize([1.0, 2, 4, 3, 5, 9, 7], 30) + np.arange(30) % 2
    columns = {name: wave * (index + 1) for index, name in enumerate(names)}
    return pd.DataFrame({"date": pd.date_range("2024-01-01", periods=30)} | columns)


def test_the_plot_shows_history_forecast_and_interval(saved_figures, tmp_path):
    name = r"$\oops{ in $"
    result = hf_tsfm.forecast(make_table([name]), 5, model="seasonal-naive", plot=tmp_path / "out.png")
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    (axes,) = saved_figures[0].axes
    drawn = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    assert axes.get_title(loc="left") == name
    np.testing.assert_array_equal(drawn["History"].get_ydata(), make_table([name])[name])
    np.testing.assert_array_equal(drawn["Forecast"].get_xdata(), result["timestamp"])
    np.testing.assert_array_equal(drawn["Forecast"].get_ydata(), result["forecast"])
    assert set(drawn["10% to 90%"].get_paths()[0].vertices[:, 1]) == {*result["q0.1"], *result["q0.9"]}


def test_many_series_show_the_largest_few_and_say_so(saved_figures, tmp_path):
    hf_tsfm.forecast(make_table([f"s{n}" for n in range(30)]), 1, model="naive", plot=tmp_path / "out.svg")
    assert [axes.get_title(loc="left") for axes in saved_figures[0].axes] == [f"s{n}" for n in range(22, 30)]
    assert saved_figures[0].get_suptitle() == "The 8 largest of 30 series"


def test_characters_that_no_font_has_give_one_warning(tmp_path, recwarn):
    hf_tsfm.forecast(make_table(["Zürich Ω", "\U00013000\U00013001"]), 2, model="naive", plot=tmp_path / "out.png")
    assert [warning.category for warning in recwarn] == [TsfmWarning]
    hf_tsfm.forecast(make_table(["Zürich Ω"]), 2, model="naive", plot=tmp_path / "out.png")
    assert len(recwarn) == 1


def test_a_gap_breaks_the_line_and_an_isolated_value_gets_a_dot(saved_figures, tmp_path):
    with_gaps = make_table(["y"]).drop(index=[10, 12])
    hf_tsfm.forecast(with_gaps, 2, model="naive", plot=tmp_path / "out.pdf")
    line, dots, *_ = saved_figures[0].axes[0].lines
    assert list(np.flatnonzero(np.isnan(line.get_ydata()))) == [10, 12]
    assert list(dots.get_ydata()) == [with_gaps.loc[11, "y"]]


@pytest.mark.parametrize(
    ("plot_ids", "hierarchy", "titles"),
    [("N1/tea", None, ["N1/tea · y"]), (["S", "total"], [[], ["state"]], ["total · y", "S · y"])],
)
def test_plot_ids_selects_the_series_and_totals_to_draw(saved_figures, tmp_path, plot_ids, hierarchy, titles):
    options = {"plot": tmp_path / "out.svg", "plot_ids": plot_ids, "hierarchy": hierarchy}
    result = hf_tsfm.forecast(build_sales(28), 3, "seasonal-naive", **options)
    assert [axes.get_title(loc="left") for axes in saved_figures[0].axes] == titles
    for axes, title in zip(saved_figures[0].axes, titles, strict=True):
        (line,) = (line for line in axes.lines if line.get_label() == "Forecast")
        np.testing.assert_array_equal(line.get_ydata(), result["forecast"][result["id"] + " · y" == title])


def test_plot_ids_requires_a_plot_and_existing_ids(tmp_path):
    with pytest.raises(ValueError, match="plot_ids='N1/tea' requires plot"):
        hf_tsfm.forecast(build_sales(28), 3, "naive", plot_ids="N1/tea")
    with pytest.raises(ValueError, match=r"plot_ids names 'N1/te'.*Did you mean 'N1/tea'"):
        hf_tsfm.forecast(build_sales(28), 3, "naive", plot=tmp_path / "out.svg", plot_ids="N1/te")
    assert not list(tmp_path.iterdir())
