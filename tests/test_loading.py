"""`load`: its arguments, damaged checkpoints, adapters and the pipeline."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import PatchTSTConfig, PatchTSTForPrediction, pipeline

import hf_tsfm
from hf_tsfm.checkpoints import compute_weights_digest, resolve_model
from tests.tiny import assert_close, tiny_model, wave


@pytest.fixture
def directory(tmp_path):
    tiny_model("timesfm").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def adapter(directory):
    settings = LoraConfig(target_modules=["v_proj"], modules_to_save=["output_layer"], init_lora_weights=False)
    get_peft_model(hf_tsfm.load(directory), settings).save_pretrained(directory.parent / "adapter")
    return directory.parent / "adapter"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("no-such-run", {}, "There is no model 'no-such-run'"),
        ("./runs/none", {}, "There is no model"),
        ("patchtst", {}, "architecture with no weights"),
        ("naive", {"precision": "fp8"}, "fp32, bf16, int8"),
        ("naive", {"device": "abacus"}, "'abacus' is not available"),
        ("naive", {"device": "cpu:x"}, "'cpu:x' is not available"),
        ("./never-opened", {"precision": "fp8"}, "fp32, bf16, int8"),
        ("naive", {"presicion": "int8"}, "no option presicion"),
    ],
)
def test_bad_arguments_are_named(name, options, message):
    with pytest.raises(ValueError, match=message):
        hf_tsfm.load(name, **options)


def test_a_directory_that_is_not_our_model_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"holds no config\.json"):
        hf_tsfm.load(tmp_path)
    PatchTSTConfig().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="of type patchtst"):
        hf_tsfm.load(tmp_path)


def test_truncated_weights_are_refused(directory):
    weights = directory / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(ValueError, match="damaged"):
        hf_tsfm.load(directory)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda directory: (directory / "model.safetensors").unlink(), "weights of .* cannot be read"),
        (lambda directory: (directory / "config.json").write_text("{"), r"config\.json of .* is damaged"),
        (lambda directory: (directory / "config.json").write_text("[]"), r"config\.json of .* is damaged"),
        (lambda directory: edit_json(directory / "config.json", model_type="tsfm_later"), "upgrade hf_tsfm"),
        (lambda directory: edit_json(directory / "config.json", hidden_size=128), "do not fit"),
        (lambda directory: edit_json(directory / "config.json", dropout="none"), "dropout must be a number"),
    ],
)
def test_a_damaged_directory_is_refused_with_the_cause(directory, damage, message):
    damage(directory)
    with pytest.raises(ValueError, match=message):
        hf_tsfm.load(directory)


def test_precision_holds_for_weights_saved_in_16_bits(tmp_path):
    model = tiny_model("timesfm").bfloat16()
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="needs float32 weights"):
        resolve_model(model, "int8")
    for precision in ("fp32", "int8"):
        expected = model.float().set_precision(precision).forecast([wave(50)], 5).point
        assert_close(hf_tsfm.load(tmp_path, precision, "cpu").forecast([wave(50)], 5).point, expected)


@pytest.mark.parametrize("fault", ["missing", "unexpected"])
def test_an_adapter_with_other_weights_is_refused(adapter, fault):
    hf_tsfm.load(adapter)
    file = adapter / "adapter_model.safetensors"
    weights = {key: tensor.clone() for key, tensor in load_file(file).items()}
    key = next(key for key in weights if "layers.0" in key)
    moved = weights.pop(key)
    save_file(weights if fault == "missing" else {**weights, key: moved, key.replace(".0.", ".7."): -moved}, file)
    with pytest.raises(ValueError, match="1 missing or unexpected weights"):
        hf_tsfm.load(adapter)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda adapter: (adapter / "adapter_model.safetensors").unlink(), "cannot be read"),
        (lambda adapter: (adapter / "adapter_model.safetensors").write_bytes(b"cut"), "damaged"),
        (lambda adapter: edit_json(adapter / "adapter_config.json", r=4), "do not fit"),
        (lambda adapter: (adapter.parent / "model").rename(adapter.parent / "moved"), "base model .* does not open"),
    ],
)
def test_a_damaged_adapter_is_refused_with_the_cause(adapter, damage, message):
    damage(adapter)
    with pytest.raises(ValueError, match=message):
        hf_tsfm.load(adapter)


def test_a_lora_adapter_opens_merged_into_its_base(directory, tmp_path):
    base = hf_tsfm.load(directory).forecast([wave(50)], 5).point
    adapted = get_peft_model(hf_tsfm.load(directory), LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    point = hf_tsfm.load(tmp_path / "adapter").forecast([wave(50)], 5).point
    assert_close(point, adapted.forecast([wave(50)], 5).point)
    assert abs(point - base).max() > 1e-3
    assert_close(hf_tsfm.load(directory).forecast([wave(50)], 5).point, base)


class TestMovedAdapter:
    @pytest.fixture
    def expected(self, directory, adapter):
        """The adapter's forecast. Afterwards, another model with the same shapes is at the path of its base."""
        (adapter / "base.json").write_text(json.dumps({"digest": compute_weights_digest(hf_tsfm.load(directory))}))
        point = hf_tsfm.load(adapter).forecast([wave(50)], 5).point
        directory.rename(directory.parent / "original")
        other = tiny_model("timesfm")
        other.network.layers[1].up_proj.weight.data[30, 30] += 1
        other.save_pretrained(directory)
        return point

    def test_another_base_at_the_old_path_is_refused(self, adapter, expected):
        with pytest.raises(ValueError, match="is not the base that the adapter"):
            hf_tsfm.load(adapter)

    @pytest.mark.parametrize("has_digest", [True, False])
    def test_its_own_copy_of_the_base_moves_with_it(self, adapter, expected, has_digest, tmp_path):
        shutil.move(tmp_path / "original", adapter / "base")
        if not has_digest:
            (adapter / "base.json").unlink()
        assert_close(hf_tsfm.load(adapter.rename(tmp_path / "moved")).forecast([wave(50)], 5).point, expected)

    def test_without_a_digest_a_base_with_other_fits_is_refused(self, directory, adapter):
        (adapter / "provenance.json").write_text(json.dumps({"fits": [{"steps": 5}]}))
        hf_tsfm.load(adapter)
        edit_json(directory / "config.json", provenance={"fits": [{"steps": 9}]})
        with pytest.raises(ValueError, match="is not the base that the adapter"):
            hf_tsfm.load(adapter)


def test_the_hub_timeout_is_capped_only_during_a_load(monkeypatch):
    timeouts = []

    def record_timeout(*arguments, **options):
        timeouts.append(constants.HF_HUB_ETAG_TIMEOUT)
        raise OSError("offline")

    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr("hf_tsfm.checkpoints.files.cached_file", record_timeout)
    with pytest.raises(ValueError, match=r"the Hub did not provide it.*offline"):
        hf_tsfm.load("example/model")
    assert (timeouts, constants.HF_HUB_ETAG_TIMEOUT) == ([86_400], 1_500_000_000)


def test_another_precision_leaves_a_loaded_model_as_it_was():
    model = tiny_model("timesfm")
    quantized = resolve_model(model, "int8", "cpu")
    assert (model.precision, quantized.precision) == ("fp32", "int8")
    assert (quantized.forecast([wave(50)], 5).point != model.forecast([wave(50)], 5).point).any()
    assert all(map(torch.Tensor.is_set_to, quantized.parameters(), model.parameters(), strict=True))


def test_the_pipeline_applies_the_models_settings(directory):
    settings = {"precision": "int8", "flip_invariance": False}
    pipe = pipeline("time-series-forecasting", model=directory, device="cpu", model_kwargs=settings)
    expected = tiny_model("timesfm", flip_invariance=False).set_precision("int8").forecast([wave(50)], 5).point
    assert_close(pipe([wave(50)], horizon=5).point, expected)


def test_the_pipeline_refuses_a_model_of_transformers(tmp_path):
    PatchTSTForPrediction(PatchTSTConfig(d_model=8, num_hidden_layers=1)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not a PatchTSTForPrediction"):
        pipeline("time-series-forecasting", model=tmp_path)
