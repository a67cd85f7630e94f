"""Saving and reloading, with and without the package."""

import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForTimeSeriesPrediction, pipeline

import hf_tsfm
from hf_tsfm.models import ARCHITECTURES, Ensemble
from tests.tiny import assert_close, tiny_model, wave

FRESH_PROCESS = """
import sys
if sys.argv[1] == "with":
    import hf_tsfm
else:
    sys.modules["hf_tsfm"] = None
import numpy as np
from transformers import AutoModel, pipeline

trust = sys.argv[1] == "without"
for directory in sys.argv[2:]:
    model = AutoModel.from_pretrained(directory, trust_remote_code=trust)
    pipe = pipeline("time-series-forecasting", model=directory, trust_remote_code=trust, device="cpu")
    series = [np.load(directory + "/series.npy")]
    results = {"direct": model.forecast(series, 40).quantiles, "piped": pipe(series, horizon=40).quantiles}
    np.savez(directory + "/results.npz", **results, **model.state_dict())
"""


@pytest.mark.slow
@pytest.mark.parametrize("package", ["with", "without"])
def test_a_fresh_process_gives_the_same_tensors_and_forecasts(package, tmp_path):
    models = {name: tiny_model(name) for name in ARCHITECTURES} | {"naive": hf_tsfm.load("naive", device="cpu")}
    models["features"] = tiny_model("tft", calendar=["hour"], num_static_features=2, num_categories=[0, 0, 3])
    models["ensemble"] = Ensemble([models["dlinear"], models["chronos2"], models["naive"]], [1, 2, 3])
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
        np.save(tmp_path / name / "series.npy", wave(70))
    environment = {**os.environ, "HF_MODULES_CACHE": str(tmp_path / "modules")}
    directories = [tmp_path / name for name in models]
    subprocess.run([sys.executable, "-c", FRESH_PROCESS, package, *directories], check=True, env=environment)
    for name, model in models.items():
        results = dict(np.load(tmp_path / name / "results.npz"))
        for interface in ("direct", "piped"):
            assert_close(results.pop(interface), model.forecast([wave(70)], 40).quantiles)
        np.testing.assert_equal(results, {key: tensor.numpy() for key, tensor in model.state_dict().items()})


@pytest.mark.parametrize("name", ARCHITECTURES)
class TestEveryArchitecture:
    def test_the_default_config_builds_through_the_auto_classes(self, name):
        config = AutoConfig.for_model(f"tsfm_{name}")
        assert (config.num_input_channels, config.provenance) == (1, None)
        for auto in (AutoModel, AutoModelForTimeSeriesPrediction):
            model = auto.from_config(config)
            assert type(model) is ARCHITECTURES[name]
        assert np.isfinite(model.forecast([wave(50)], 3).point).all()

    def test_every_setting_survives(self, name, tmp_path):
        is_group_model = ARCHITECTURES[name].config_class().capabilities.variates == "any"
        overrides = (
            {"quantile_levels": [0.2, 0.5]} if is_group_model else {"quantile_levels": None, "scaling": "revin"}
        )
        model = tiny_model(name, **overrides, provenance={"datasets": ["m4_hourly"]})
        model.save_pretrained(tmp_path)
        reopened = AutoModelForTimeSeriesPrediction.from_pretrained(tmp_path, device_map="auto")
        assert reopened.config.provenance == {"datasets": ["m4_hourly"]}
        assert reopened.forecast([wave(50)], 5).quantile_levels == overrides["quantile_levels"]
        assert_close(reopened.forecast([wave(50) / 1000], 5).point, model.forecast([wave(50) / 1000], 5).point, 1e-3)

    @pytest.mark.parametrize("fault", ["missing", "unexpected"])
    def test_a_checkpoint_with_other_weights_is_refused(self, name, fault, tmp_path):
        tiny_model(name).save_pretrained(tmp_path)
        weights = {key: tensor.clone() for key, tensor in load_file(tmp_path / "model.safetensors").items()}
        if fault == "missing":
            weights.popitem()
        else:
            weights["stray.weight"] = torch.zeros(3)
        save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
        for opener in (AutoModel.from_pretrained, hf_tsfm.load):
            with pytest.raises(ValueError, match=f"1 {fault} weights"):
                opener(tmp_path)

    def test_it_can_be_saved_over_the_file_that_it_maps(self, name, tmp_path):
        expected = tiny_model(name).forecast([wave(50)], 5).point
        tiny_model(name).save_pretrained(tmp_path)
        model = hf_tsfm.load(tmp_path)
        model.save_pretrained(tmp_path)
        for opened in (model, hf_tsfm.load(tmp_path), pipeline("time-series-forecasting", model=model).model):
            assert_close(opened.forecast([wave(50)], 5).point, expected)


def test_a_checkpoint_carries_no_code_of_other_architectures(tmp_path):
    tiny_model("dlinear").save_pretrained(tmp_path)
    file_names = " ".join(path.name for path in tmp_path.glob("*.py"))
    assert [name for name in [*ARCHITECTURES, "naive", "ensemble", "external"] if name in file_names] == ["dlinear"]


def test_an_old_transformers_is_refused_with_the_required_version(monkeypatch):
    installed_version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: "4.57.6" if name == "transformers" else installed_version(name)
    )
    spec = importlib.util.find_spec("hf_tsfm.models.configuration_base")
    with pytest.raises(ImportError, match=r"transformers>=5\.\d+.*found transformers==4\.57\.6"):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def test_a_checkpoint_from_a_later_format_is_refused(tmp_path):
    tiny_model("cats").save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    assert settings["format_version"] == 1
    (tmp_path / "config.json").write_text(json.dumps({**settings, "format_version": 2}))
    with pytest.raises(ValueError, match="upgrade hf_tsfm"):
        hf_tsfm.load(tmp_path)


def test_transformers_own_types_are_left_alone():
    for model_type in ("patchtst", "timesfm", "timesfm2_5"):
        assert type(AutoConfig.for_model(model_type)).__module__.startswith("transformers.")


def test_a_new_head_is_made_only_when_asked_for(tmp_path):
    model = tiny_model("patchtst")
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        AutoModel.from_pretrained(tmp_path, prediction_length=8)
    shorter = AutoModel.from_pretrained(tmp_path, prediction_length=8, ignore_mismatched_sizes=True)
    torch.testing.assert_close(shorter.layers.state_dict(), model.layers.state_dict())
    assert shorter.head.weight.abs().max().item() == pytest.approx(shorter.head.in_features**-0.5, rel=0.01)
    assert shorter.forecast([wave(50)]).point.shape == (1, 8)


def test_settings_changed_while_loading_are_checked(tmp_path):
    tiny_model("cats").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="scaling must be one of"):
        AutoModel.from_pretrained(tmp_path, scaling="robust")


def test_settings_may_be_numpy_scalars(tmp_path):
    tiny_model("cats", prediction_length=np.int64(24), dropout=np.float32(0.5)).save_pretrained(tmp_path)
    config = hf_tsfm.load(tmp_path).config
    assert (config.prediction_length, config.dropout) == (24, 0.5)


@pytest.mark.parametrize("name", ["TsfmTimesFmConfig", "TsfmTimesFmXConfig", "TsfmChronos2Config"])
def test_a_config_with_rotary_embeddings_refuses_an_odd_head_size(name):
    with pytest.raises(ValueError, match=r"hidden_size / num_attention_heads must be even, .* not 3"):
        getattr(hf_tsfm, name)(hidden_size=6, num_attention_heads=2)
