"""`ExternalModel` and `Ensemble` on arrays."""

import json

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import AutoModel

import hf_tsfm
from hf_tsfm.checkpoints import resolve_model
from hf_tsfm.models import Ensemble, ExternalModel, ForecastModel
from tests.tiny import assert_close, tiny_model, wave


def predict_exponential(series, horizon, quantile_levels):
    """The last value, plus a standard exponential variable."""
    return [np.tile(values[-1] + stats.expon.ppf(quantile_levels), (horizon, 1)) for values in series]


class TestExternalModel:
    def test_it_gives_the_functions_quantiles_at_any_level_and_their_mean(self):
        result = ExternalModel(predict_exponential).forecast([[1.0, 2.0], [4.0, 9.0, 7.0]], 3, [0.025, 0.975])
        last_values = np.array([[2], [7]]).repeat(3, axis=1)
        assert_close(result.quantiles, last_values[..., None] - np.log([0.975, 0.025]))
        assert_close(result.point, last_values + np.log(2))
        assert_close(result.mean, last_values + 1, tolerance=0.01)

    @pytest.mark.parametrize(("missing", "filled"), [("interpolate", 3), ("keep", np.nan)])
    def test_the_function_sees_only_the_context(self, missing, filled):
        calls = []

        def record_call(series, *arguments):
            calls.append([values.tolist() for values in series])
            return predict_exponential(series, *arguments)

        model = ExternalModel(record_call, context_length=3, missing=missing)
        model.forecast_at([np.nan, 1, 2, np.nan, 4, 5], [0, 6], [0, 0], [5, 3], 2, batch_size=1)
        np.testing.assert_equal(calls, [[[2, filled, 4]], [[1, 2]]])

    @pytest.mark.parametrize(
        ("result", "message"),
        [
            (np.zeros((2, 5)), r"'theta' must return \(batch, horizon, levels\), the shape \(2, 5, 9\), not \(2, 5\)"),
            ([[1], [1, 2]], "'theta' must return .* as an array of numbers"),
            (None, "'theta' must return"),
            (np.stack([np.ones((5, 9)), np.full((5, 9), np.inf)]), "Series 1 got .* not finite from 'theta'"),
        ],
    )
    def test_invalid_output_is_refused_by_name(self, result, message):
        with pytest.raises(ValueError, match=message):
            ExternalModel(lambda *_: result, name="theta").forecast([wave(20), wave(10)], 5)


class TestEnsemble:
    @pytest.fixture
    def members(self):
        return [tiny_model("timesfm"), tiny_model("chronos2"), hf_tsfm.load("naive"), hf_tsfm.load("seasonal-naive")]

    def test_it_averages_its_members(self, members):
        models, weights = [*members, ExternalModel(predict_exponential)], [4, 3, 0, 2, 1]
        arguments = [wave(50), 9 + wave(30)], 20, [0.1, 0.25, 0.9]
        ensemble, forecasts = Ensemble(models, weights), [model.forecast(*arguments) for model in models]
        assert isinstance(ensemble, ForecastModel)
        for name in ("point", "mean", "quantiles"):
            expected = np.average([getattr(forecast, name) for forecast in forecasts], axis=0, weights=weights)
            assert_close(getattr(ensemble.forecast(*arguments), name), expected)
        with pytest.raises(ValueError, match=r"0\.05 is outside"):
            ensemble.forecast([wave(50)], 5, [0.05])

    def test_a_point_model_moves_the_quantiles_without_narrowing_them(self):
        models = [tiny_model("dlinear", quantile_levels=None), hf_tsfm.load("naive")]
        point_only, naive, result = (model.forecast([wave(50)], 5) for model in (*models, Ensemble(models)))
        assert_close(result.quantiles, naive.quantiles + (point_only.point - naive.point)[..., None] / 2)

    def test_names_and_nested_ensembles_are_members_and_get_the_season(self):
        ensemble = Ensemble([Ensemble(["naive", "seasonal-naive"], [1, 3]), "naive"], [2, 1]).with_season(2)
        assert_close(ensemble.forecast([[0, 0, 10, 20]], 2).point, [[15, 20]])

    def test_it_saves_and_reloads_with_column_names_apart_from_the_config(self, members, tmp_path):
        provenance = {"fingerprints": [{"digest": "abc"}], "fits": [{"covariates": 1}]}
        members[0].config.update({"provenance": provenance, "covariate_names": {"covariates": ["price"]}})
        ensemble = Ensemble(members, [1, 2, 3, 4])
        ensemble.save_pretrained(tmp_path)
        settings = (tmp_path / "config.json").read_text()
        assert "price" not in settings
        assert settings.count("abc") == 1
        assert json.loads(settings)["provenance"] == provenance
        for loaded in (hf_tsfm.load(tmp_path), AutoModel.from_pretrained(tmp_path)):
            assert_close(loaded.forecast([wave(50)], 20).quantiles, ensemble.forecast([wave(50)], 20).quantiles)
            assert loaded.members[0].config.covariate_names == {"covariates": ["price"]}

    def test_an_external_member_cannot_be_saved(self, tmp_path):
        with pytest.raises(ValueError, match="'predict_exponential' runs outside"):
            Ensemble(["naive", ExternalModel(predict_exponential)]).save_pretrained(tmp_path)
        assert not list(tmp_path.iterdir())

    def test_another_precision_reaches_copies_of_the_members(self):
        model = tiny_model("timesfm")
        actual = resolve_model(Ensemble([model]), "int8", "cpu").forecast([wave(50)], 5).point
        assert model.precision == "fp32"
        assert_close(actual, model.set_precision("int8").forecast([wave(50)], 5).point, tolerance=1e-6)

    @pytest.mark.parametrize(
        ("models", "weights", "message"),
        [
            ([], None, "at least one model"),
            ("naive", None, "must be a list"),
            ([torch.nn.Identity()], None, "not Identity"),
            (["naive"], [1, 2], "1 non-negative numbers"),
            (["naive", "naive"], [2, -1], "non-negative"),
            (["naive"], [0], "positive sum"),
        ],
    )
    def test_invalid_arguments_are_named(self, models, weights, message):
        with pytest.raises(ValueError, match=message):
            Ensemble(models, weights)
