"""`compare`: fitting, ranking and saving several candidates."""

import numpy as np
import pandas as pd
import pytest
from transformers import AutoModel

import hf_tsfm
from hf_tsfm.data.fingerprint import count_fitted_steps
from hf_tsfm.data.tables import read_panel
from hf_tsfm.evaluation.results import Backtest
from hf_tsfm.models import Ensemble, ExternalModel
from tests.tiny import tiny_model
from tests.training.tables import create_untrained_model, have_equal_weights, record, shops

pytestmark = pytest.mark.filterwarnings("ignore:.*(loses to seasonal naive|did not beat|is left out|too short)")


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    directory = tmp_path_factory.mktemp("compare")
    tiny_model("timesfm").save_pretrained(directory / "tiny")
    models = {"own": "patchtst", "zero-shot": directory / "tiny", "absent": directory / "absent", "naive": "naive"}
    arguments = {"table": shops(300, 200), "horizon": 6, "models": models, "max_steps": 40, "ensemble": False}
    arguments |= {"output_dir": directory / "run", "report": directory / "report.html"}
    return hf_tsfm.compare(**arguments), arguments


def test_models_are_ranked_with_intervals_and_a_failure_affects_no_other(compared):
    comparison, arguments = compared
    scores = comparison.scores
    assert comparison.best == scores["model"][0] == "own"
    assert set(scores["model"]) == {"own", "zero-shot", "naive", "seasonal-naive"}
    assert scores["mase"].is_monotonic_increasing
    assert ((scores["mase_low"] < scores["mase"]) & (scores["mase"] < scores["mase_high"])).all()
    assert list(comparison.failures) == ["absent"]
    assert "absent failed: There is no model" in repr(comparison)
    assert comparison.verdict.startswith("own beats seasonal naive")
    assert comparison.verdict in arguments["report"].read_text()


def test_the_saved_winner_gets_its_scores_again_in_a_backtest(compared):
    comparison, arguments = compared
    saved = AutoModel.from_pretrained(arguments["output_dir"])
    assert have_equal_weights(saved, comparison.model)
    again = hf_tsfm.backtest(arguments["table"], 6, {"own": saved, "zero-shot": arguments["models"]["zero-shot"]})
    expected = comparison.scores.set_index("model").drop("naive")
    pd.testing.assert_frame_equal(again.scores.set_index("model"), expected)


def test_crps_is_compared_at_the_levels_that_every_model_has():
    models = {"narrow": tiny_model("cats", quantile_levels=[0.25, 0.5, 0.75]), "wide": tiny_model("timesfm")}
    comparison = hf_tsfm.compare(shops(200), 6, models, metric="crps", windows=5, ensemble=False)
    expected = hf_tsfm.backtest(shops(200), 6, models, metric="crps", windows=5, quantile_levels=[0.25, 0.5, 0.75])
    pd.testing.assert_frame_equal(
        comparison.scores.set_index("model"), expected.scores.set_index("model"), check_like=True
    )


def test_the_same_call_fits_nothing_again_and_another_is_refused(compared):
    comparison, arguments = compared
    weights = arguments["output_dir"] / "candidates/1-own/model.safetensors"
    written = weights.stat().st_mtime_ns
    pd.testing.assert_frame_equal(hf_tsfm.compare(**arguments | {"report": None}).scores, comparison.scores)
    assert weights.stat().st_mtime_ns == written
    with pytest.raises(ValueError, match=r"windows changed.*--overwrite"):
        hf_tsfm.compare(**arguments, windows=3)


@pytest.mark.parametrize("plan", [{"windows": 5}, {"cutoffs": ["2024-12-01", "2024-12-25"]}])
def test_no_row_after_the_first_cutoff_reaches_a_fit(plan):
    # The short series starts after the first cutoff.
    table = shops(200, 28)
    changed = table.assign(sales=table["sales"] + 0.01 * (table["date"] > "2024-12-01") * table["sales"] ** 2)
    first, second = (hf_tsfm.compare(each, 6, ["patchtst"], max_steps=15, **plan) for each in (table, changed))
    assert first.best == second.best == "patchtst"
    assert have_equal_weights(first.model, second.model)
    assert record(first.model) == record(second.model)


def test_an_insignificant_lead_is_reported():
    equal_models = [tiny_model("patchtst"), tiny_model("patchtst")]
    comparison = hf_tsfm.compare(shops(300), 6, equal_models, ensemble=False)
    assert set(comparison.scores["model"]) == {"patchtst", "patchtst (2)", "seasonal-naive"}
    assert comparison.verdict.endswith("is not significant.")


def test_a_checkpoint_can_be_fine_tuned_and_the_winner_refitted(tmp_path):
    create_untrained_model("timesfm").save_pretrained(tmp_path)
    table = shops(200)
    comparison = hf_tsfm.compare(
        table, 6, [str(tmp_path), f"{tmp_path}+lora"], max_steps=30, refit=True, ensemble=False
    )
    assert comparison.best == f"{tmp_path}+lora"
    assert record(comparison.model)["method"] == "lora"
    assert record(comparison.model)["refit_steps"] > 0
    assert count_fitted_steps(comparison.model.config.provenance, read_panel(table)) == [200]


def test_seasonal_naive_can_win_and_a_model_fitted_on_the_windows_is_left_out(tmp_path):
    table = shops(200).assign(sales=np.arange(200) % 7 + np.random.default_rng(0).random(200) / 10)
    leaky_model = hf_tsfm.fit(table, 6, max_steps=2)
    comparison = hf_tsfm.compare(table, 6, [leaky_model, "naive"], output_dir=tmp_path)
    assert comparison.best == "seasonal-naive"
    assert "was fitted on rows" in comparison.failures["patchtst"]
    np.testing.assert_allclose(hf_tsfm.forecast(table, 7, tmp_path)["forecast"], table["sales"][-7:])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"models": []}, "empty"),
        ({"models": ["patchtst"], "horizon": 40}, "Every model failed. patchtst: Too little .* first cutoff"),
        ({"metric": "coverage"}, "coverage"),
        ({"report": "report.txt"}, "html"),
        ({"time_limit": 0}, "time_limit"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        hf_tsfm.compare(shops(100), **arguments)


def test_later_values_of_one_series_change_no_forecast_of_another_that_ends_earlier():
    table = shops(200, 200, 200)
    table.loc[table["shop"] != "c", "date"] -= pd.Timedelta(days=40)
    models, frames = ["dlinear", "naive"], []
    for shift in (0, 50):
        # 2024-10-22 is the first cutoff of a and b.
        sales = table["sales"] + shift * ((table["shop"] == "c") & (table["date"] > "2024-10-22"))
        forecasts = hf_tsfm.compare(table.assign(sales=sales), 6, models, windows=5, max_steps=9).backtest.forecasts
        frames.append(forecasts[forecasts["id"] != "c"].sort_values(["model", "id", "timestamp"], ignore_index=True))
    assert frames[0]["cutoff"].min() == pd.Timestamp("2024-10-22")
    assert {*frames[0]["model"]} == {"dlinear", "naive", "ensemble"}
    pd.testing.assert_frame_equal(*frames)


def make_constant_model(value):
    def predict_quantiles(series, horizon, quantile_levels):
        return np.broadcast_to(value + np.array(quantile_levels) - 0.5, (len(series), horizon, len(quantile_levels)))

    return ExternalModel(predict_quantiles, name=f"constant {value}")


def test_the_ensemble_is_weighted_on_windows_before_the_scored_ones(tmp_path):
    # The level is 10 up to the first cutoff. The errors there are 4, 5 and 90, which make weights of 1 and 0.8 ** 4.
    level = (6 + 15 * 0.8**4) / (1 + 0.8**4)
    table = shops(200).assign(sales=np.where(np.arange(200) < 170, 10, level) + np.resize([0.001, -0.001], 200))
    with pytest.warns(UserWarning, match="ensemble, was not saved"):
        models = [make_constant_model(value) for value in (6, 15, 100)]
        comparison = hf_tsfm.compare(table, 6, models, windows=5, output_dir=tmp_path)
    assert {*comparison.scores["model"]} == {"constant 6", "constant 15", "constant 100", "ensemble", "seasonal-naive"}
    assert comparison.best == "ensemble"
    np.testing.assert_allclose(hf_tsfm.forecast(table, 6, comparison.model)["forecast"], level, rtol=1e-4)


def test_an_ensemble_that_wins_is_refitted_saved_and_accepted_by_a_rerun(tmp_path, monkeypatch):
    initialize = Backtest.__init__

    def rank_ensemble_first(backtest, *args):
        initialize(backtest, *args)
        backtest.ranking.sort(key=lambda name: name != "ensemble")

    monkeypatch.setattr(Backtest, "__init__", rank_ensemble_first)
    arguments = {"table": shops(200), "horizon": 6, "models": ["dlinear", "naive"], "max_steps": 9, "refit": True}
    for _ in range(2):
        model = hf_tsfm.compare(**arguments, output_dir=tmp_path).model
        assert isinstance(model, Ensemble)
        assert have_equal_weights(hf_tsfm.load(tmp_path), model)
    assert count_fitted_steps(model.config.provenance, read_panel(arguments["table"])) == [200]


def test_an_intermittent_table_is_ranked_by_rmsse():
    generator = np.random.default_rng(0)
    table = shops(200, 200).assign(sales=generator.poisson(0.3, 400))
    comparison = hf_tsfm.compare(table, 6, ["naive", make_constant_model(0), make_constant_model(0.3)], ensemble=False)
    scores = comparison.scores.set_index("model")
    assert (comparison.best, scores["mase"].idxmin()) == ("constant 0.3", "constant 0")


def test_an_in_context_model_is_fine_tuned_and_compared_with_covariates(tmp_path):
    tiny_model("chronos2").save_pretrained(tmp_path)
    table = shops(120).assign(price=np.arange(120) % 5, visits=np.arange(120) % 3)
    models, options = [str(tmp_path), f"{tmp_path}+lora"], {"covariates": "price", "past_covariates": "visits"}
    comparison = hf_tsfm.compare(table, 6, models, max_steps=2, windows=2, **options)
    assert {*comparison.scores["model"]} == {*models, "ensemble", "seasonal-naive"}
