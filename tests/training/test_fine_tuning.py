"""`fit` from a checkpoint: in full, with LoRA, or in its head only."""

import copy
import re

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModel, Trainer, TrainingArguments

import hf_tsfm
from hf_tsfm.checkpoints import DEFAULT_MODEL
from hf_tsfm_cli.app import main
from tests.tiny import assert_close, tiny_model, wave
from tests.training.tables import QUICK, create_untrained_model, have_equal_weights, record, shops

METHODS = {"full": {}, "lora": {"lora": True}, "head_only": {"head_only": True}}
MASKED = {"mask_ratio": 0.4, "patch_stride": 8}
BRIEF = {"max_steps": 8, "batch_size": 16, "learning_rate": 0.004}
pytestmark = pytest.mark.filterwarnings("ignore:.*(loses to seasonal naive|did not beat)")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("architecture", ["timesfm", "patchtst", "chronos2"])
def test_what_fine_tuning_wrote_forecasts_as_the_model_in_memory(architecture, method, tmp_path):
    create_untrained_model(architecture).save_pretrained(tmp_path / "start")
    table, run = shops(200), tmp_path / "run"
    table.loc[50, "sales"] = np.nan
    table.to_csv(tmp_path / "sales.csv", index=False)
    model = hf_tsfm.fit(table, 16, tmp_path / "start", run, **METHODS[method], **BRIEF)
    start = hf_tsfm.load(tmp_path / "start")
    assert (record(model)["method"], record(model)["steps"], record(model)["base_model"]) == (method, 8, None)
    assert have_equal_weights(model, start, "layers") == (method == "head_only")
    assert have_equal_weights(model, start, "norm") == (method != "full")
    assert not have_equal_weights(model, start)

    expected = hf_tsfm.forecast(table, 16, model)["forecast"]
    assert_close(hf_tsfm.forecast(table, 16, AutoModel.from_pretrained(run))["forecast"], expected)
    for directory in [run, run / "adapter"][: 1 + (method == "lora")]:
        with pytest.raises(SystemExit, match="0"):
            main(f"forecast {tmp_path}/sales.csv --horizon 16 --model {directory} -o {tmp_path}/out.csv".split())
        assert_close(np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1, usecols=3), expected)
        with pytest.raises(ValueError, match="was fitted on rows"):
            hf_tsfm.backtest(table, 16, directory)


@pytest.mark.parametrize("horizon", [10, 200])
@pytest.mark.parametrize(("architecture", "method"), [("timesfm", "full"), ("patchtst", "lora"), ("cats", "full")])
def test_any_horizon_is_honoured_and_the_callers_model_is_unchanged(architecture, method, horizon, tmp_path):
    start = create_untrained_model(architecture)
    before = copy.deepcopy(start)
    model = hf_tsfm.fit(shops(600), horizon, start, tmp_path, **METHODS[method], **BRIEF)
    assert record(model)["steps"] == 8
    assert model.config.prediction_length == (16 if architecture == "timesfm" else horizon)
    assert have_equal_weights(start, before)
    assert start.config.to_dict() == before.config.to_dict()
    assert all(weight.requires_grad for weight in [*start.parameters(), *model.parameters()])
    if method == "lora":
        actual, expected = (each.forecast([wave(99)]).point for each in (hf_tsfm.load(tmp_path / "adapter"), model))
        assert_close(actual, expected)


@pytest.mark.parametrize(("method", "rate"), [("full", 3.0), ("full", 1e30), ("lora", 3.0)])
def test_an_excessive_rate_returns_the_starting_model(method, rate, tmp_path):
    start = hf_tsfm.fit(shops(300, seed=3), 12, max_steps=25, batch_size=32)
    with pytest.warns(UserWarning, match="did not beat the starting model"):
        model = hf_tsfm.fit(shops(80), 18, start, tmp_path, **METHODS[method], **BRIEF | {"learning_rate": rate})
    assert have_equal_weights(model, start)
    assert record(model)["steps"] == 0
    assert record(model)["validation"]["after"] == record(model)["validation"]["before"]
    assert len(model.config.provenance["fits"]) == 2
    if method == "lora":
        assert have_equal_weights(hf_tsfm.load(tmp_path / "adapter"), start)


@pytest.mark.parametrize("probe", [True, False])
def test_a_masked_patchtst_is_probed_or_fine_tuned(probe):
    start = tiny_model("patchtst", **MASKED)
    model = hf_tsfm.fit(shops(300), 24, start, head_only=probe, **BRIEF)
    assert (model.config.mask_ratio, model.config.prediction_length) == (None, 24)
    assert have_equal_weights(model, start, "layers") == probe


def test_a_new_head_learns_alone_before_the_layers_do():
    start = tiny_model("patchtst", **MASKED)
    model = hf_tsfm.fit(shops(300), 16, start, max_steps=9, batch_size=16)
    counts = [each.layers[0].attention_norm.num_batches_tracked for each in (model, start)]
    assert counts[0] - counts[1] == 6


def test_the_stock_trainer_picks_the_best_masked_patchtst(tmp_path):
    windows = [{"past_values": torch.tensor(wave(96, seed)).float()[:, None]} for seed in range(8)]
    each_step = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    arguments = TrainingArguments(tmp_path, max_steps=2, use_cpu=True, **each_step)
    trainer = Trainer(tiny_model("patchtst", **MASKED), arguments, train_dataset=windows, eval_dataset=windows)
    trainer.train()
    assert trainer.state.best_metric == pytest.approx(trainer.evaluate()["eval_loss"])


def test_the_starting_model_is_never_overwritten(tmp_path):
    start = tiny_model("patchtst")
    start.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="would replace the model"):
        hf_tsfm.fit(shops(100), 16, tmp_path, tmp_path, overwrite=True, **QUICK)
    assert have_equal_weights(hf_tsfm.load(tmp_path), start)


def test_levels_outside_a_checkpoints_own_are_refused():
    with pytest.raises(ValueError, match="outside the model's range"):
        hf_tsfm.fit(shops(100), 16, tiny_model("patchtst"), quantile_levels=[0.99], **QUICK)


@pytest.mark.parametrize("has_base_directory", [False, True])
def test_a_moved_adapter_never_loads_another_base(has_base_directory, tmp_path):
    start = create_untrained_model("timesfm")
    start.save_pretrained(tmp_path / "base")
    source = tmp_path / "base" if has_base_directory else start
    model = hf_tsfm.fit(shops(200), 16, source, tmp_path / "run", lora=True, **BRIEF)
    moved = (tmp_path / "run" / "adapter").rename(tmp_path / "moved")
    for old_path in (tmp_path / "base", tmp_path / "run" / "adapter" / "base"):
        tiny_model("timesfm", seed=1, flip_invariance=False).save_pretrained(old_path)
    if has_base_directory:
        with pytest.raises(ValueError, match="base"):
            hf_tsfm.load(moved)
    else:
        assert_close(hf_tsfm.load(moved).forecast([wave(99)]).point, model.forecast([wave(99)]).point)


@pytest.mark.slow
def test_lora_on_googles_weights_names_them_and_not_a_copy(tmp_path):
    model = hf_tsfm.fit(shops(120), 10, DEFAULT_MODEL, tmp_path, lora=True, **QUICK)
    assert record(model)["base_model"] == DEFAULT_MODEL
    assert sum(file.stat().st_size for file in (tmp_path / "adapter").rglob("*")) < 20e6
    actual, expected = (each.forecast([wave(99)], 10).point for each in (hf_tsfm.load(tmp_path / "adapter"), model))
    assert_close(actual, expected)


def test_one_long_series_does_not_set_the_context_of_many_short_ones(caplog):
    lengths = [30] * 100 + [600]
    frames = [
        pd.DataFrame({"id": f"series {index}", "day": pd.date_range(end="2026-01-01", periods=length), "y": values})
        for index, length in enumerate(lengths)
        for values in [wave(length, index)]
    ]
    with caplog.at_level("INFO", "hf_tsfm"):
        hf_tsfm.fit(pd.concat(frames), 4, tiny_model("timesfmx", context_length=512), max_steps=1)
    assert int(re.search(r"a context of (\d+) steps", caplog.text)[1]) <= 64


def test_lora_does_not_change_the_config_of_a_model_in_memory(tmp_path):
    start = AutoModel.from_config(hf_tsfm.TsfmTimesFmXConfig(hidden_size=16, num_hidden_layers=1))
    expected = start.config.to_dict()
    hf_tsfm.fit(shops(200), 6, start, tmp_path, lora=True, **BRIEF)
    assert start.config.to_dict() == expected
    assert (tmp_path / "adapter/base/config.json").exists()


def test_timesfmx_fine_tuning_limits_the_loss_to_the_horizon_and_interpolates_the_weights():
    start, horizon, learning_rate = create_untrained_model("timesfmx"), 5, 1e-3
    model = hf_tsfm.fit(shops(300), horizon, start, max_steps=1, batch_size=32, learning_rate=learning_rate)
    change = (model.network.head.bias - start.network.head.bias).view(-1, model.config.output_patch_length).abs()
    # AdamW's first step moves every weight that has a gradient by the learning rate.
    assert change[:, :horizon].median().item() == pytest.approx(0.7 * learning_rate, rel=0.01)
    assert not change[:, horizon:].any()
    assert record(model)["validation"]["after"]["crps"] < record(model)["validation"]["before"]["crps"]


def test_timesfmx_weights_are_not_interpolated_if_the_score_exceeds_the_tolerance():
    start, learning_rate = create_untrained_model("timesfmx"), 0.01
    start.initialize_head()
    start.network.head.bias.data += 2
    model = hf_tsfm.fit(shops(300), 5, start, max_steps=1, batch_size=32, learning_rate=learning_rate)
    change = (model.network.head.bias - start.network.head.bias).abs()
    assert change.max().item() == pytest.approx(learning_rate, rel=0.01)
