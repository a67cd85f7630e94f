import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModel, TrainerCallback
from transformers.integrations import integration_utils

import hf_tsfm
from hf_tsfm.data.corpus.batches import MixtureBatches
from hf_tsfm.data.corpus.prepare import prepare
from hf_tsfm.data.fingerprint import count_fitted_steps
from hf_tsfm.data.tables import TableOptions, read_panel
from hf_tsfm.models.timesfm_layers import TimesFmAttention
from hf_tsfm.training import settings
from hf_tsfm.training.history import draw_curves
from hf_tsfm.training.pretrain.recipe import load_recipe
from hf_tsfm.training.pretrain.validation import Validation
from hf_tsfm_cli.app import main
from tests.corpora import waves
from tests.fake_hub import COMMIT, serve_fake_hub
from tests.training.runs import TINY, TINY_MODEL, read_log_values, read_provenance, read_weights

RECIPES = Path(__file__).parents[2] / "configs" / "pretrain"


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    with serve_fake_hub(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("hf_tsfm.training.history.draw_curves", draw_curves)
        hf_tsfm.pretrain(TINY, output_dir=directory, data_root=corpus, max_steps=20, save_steps=3)
    return directory


def test_the_directory_holds_the_model_its_curves_and_the_last_checkpoints(run):
    assert AutoModel.from_pretrained(run).forecast([np.arange(40.0)], horizon=5).point.shape == (1, 5)
    assert (run / "loss.png").read_bytes().startswith(b"\x89PNG")
    best = min((10, 20), key=read_log_values(run, "eval_relative_crps").get)
    assert {directory.name for directory in run.glob("checkpoint-*")} == {
        f"checkpoint-{step}" for step in (best, 18, 20)
    }
    assert list(read_log_values(run, "eval_loss")) == [0, 10, 20]
    assert all(rate > 0 for rate in read_log_values(run, "windows_per_second").values())
    assert all(0 < share < 1 for share in read_log_values(run, "waiting_share").values())


def test_the_rate_warms_up_and_follows_a_cosine(run):
    expected = [0, 0.005] + [0.005 * (1 + math.cos(math.pi * step / 18)) for step in range(18)]
    assert list(read_log_values(run, "learning_rate").values()) == pytest.approx(expected)


def test_provenance_counts_what_was_drawn_and_names_only_public_sets(run):
    record = read_provenance(run)
    assert sum(record["windows"].values()) == record["steps"] * 8
    public, private = sorted(name for name in record["windows"] if not name.startswith("synthetic/"))
    assert public == "m5" and private.startswith("sha256:")
    assert record["held_out"] == ["hog"] and record["excluded"] == ["long-horizon"]


def test_no_file_holds_a_local_path_a_token_or_a_private_name(run, corpus):
    for file in (file for file in run.rglob("*") if file.is_file()):
        for secret in (str(corpus.parent), "hf_stand_in", "acme_payroll"):
            assert secret.encode() not in file.read_bytes(), file


def test_a_corpus_streams_from_the_hub_through_loader_workers(corpus, tmp_path):
    with serve_fake_hub() as hub:
        hub.datasets["lab/corpus"] = corpus
        hf_tsfm.pretrain(TINY, output_dir=tmp_path, data_root="lab/corpus", workers=2)
    assert read_provenance(tmp_path)["corpus"] == f"lab/corpus@{COMMIT}"
    assert {"m5", "acme_payroll"} <= read_provenance(tmp_path)["windows"].keys()


def test_a_loaders_error_in_the_very_first_batch_reaches_the_user(tmp_path, monkeypatch):
    def failing(*_):
        raise ValueError("Cannot read the shard.")

    monkeypatch.setattr(MixtureBatches, "__call__", failing)
    with pytest.raises(ValueError, match="Cannot read the shard"):
        hf_tsfm.pretrain(TINY, output_dir=tmp_path)


@pytest.mark.parametrize("on_hub", [False, True])
def test_a_model_knows_the_prepared_rows_that_it_has_seen(tmp_path, on_hub):
    table = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=300), "sales": waves(1, 300)[0]})
    prepare(table[:250], tmp_path / "corpus", name="sales")
    with serve_fake_hub() as hub:
        hub.datasets["lab/corpus"] = tmp_path / "corpus"
        root = "lab/corpus" if on_hub else tmp_path / "corpus"
        model = hf_tsfm.pretrain(TINY, output_dir=tmp_path / "run", data_root=root, max_steps=1)
    assert count_fitted_steps(model.config.provenance, read_panel(table, TableOptions())) == [250]


def test_validation_stops_the_run_and_picks_its_model(tmp_path, monkeypatch):
    scores = iter([0.1, 0.9, 0.5, 0.7, 0.6, 0.8])
    monkeypatch.setattr(
        Validation, "__call__", lambda *_: {"loss": 1, "relative_mae": 1, "relative_crps": next(scores)}
    )
    hf_tsfm.pretrain(TINY, output_dir=tmp_path, max_steps=50, eval_steps=2, save_steps=1, patience=3)
    assert max(read_log_values(tmp_path, "loss")) == 10 and read_provenance(tmp_path)["steps"] == 4
    torch.testing.assert_close(read_weights(tmp_path), read_weights(tmp_path / "checkpoint-4"), atol=0, rtol=0)
    (tmp_path / "config.json").unlink()
    hf_tsfm.pretrain(TINY, output_dir=tmp_path, max_steps=50, eval_steps=2, save_steps=1, patience=3)
    assert max(read_log_values(tmp_path, "loss")) == 10 and read_provenance(tmp_path)["steps"] == 4


def test_trackers_get_the_curves(tmp_path, monkeypatch):
    keys = set()

    class Tracker(TrainerCallback):
        def on_log(self, *_, logs, **__):
            keys.update(logs)

    monkeypatch.setitem(integration_utils.INTEGRATION_TO_CALLBACK, "tensorboard", Tracker)
    monkeypatch.setattr(settings, "get_available_reporting_integrations", lambda: ["tensorboard"])
    hf_tsfm.pretrain(TINY, output_dir=tmp_path, max_steps=1, report_to="tensorboard")
    assert {"loss", "eval_loss", "eval_relative_mae", "windows_per_second", "waiting_share"} <= keys


def test_activation_checkpointing_runs_each_layer_again_and_changes_no_weight(run, corpus, tmp_path, monkeypatch):
    forward, modes = TimesFmAttention.forward, []
    monkeypatch.setattr(TimesFmAttention, "forward", lambda *args: modes.append(args[0].training) or forward(*args))
    fields = {"data_root": corpus, "max_steps": 20, "save_steps": 20, "activation_checkpointing": True}
    hf_tsfm.pretrain(TINY, output_dir=tmp_path, **fields)
    assert sum(modes) == 2 * 20
    torch.testing.assert_close(read_weights(tmp_path), read_weights(run), atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_compiled_layers_learn_what_plain_ones_do(corpus, tmp_path):
    recipe = TINY | {"model": TINY["model"] | {"dropout": 0.0}, "data_root": corpus}
    for name in ("plain", "compiled"):
        hf_tsfm.pretrain(recipe, output_dir=tmp_path / name, compile=name == "compiled")
    assert read_log_values(tmp_path / "compiled", "eval_loss") == pytest.approx(
        read_log_values(tmp_path / "plain", "eval_loss"), 1e-3
    )
    assert read_weights(tmp_path / "compiled").keys() == read_weights(tmp_path / "plain").keys()


@pytest.mark.parametrize("recipe", sorted(RECIPES.iterdir()), ids=lambda path: path.stem)
def test_every_recipe_takes_a_real_step(recipe, corpus, tmp_path):
    sizes = {f"model.{name}": size for name, size in TINY_MODEL.items() if name.startswith(("hidden", "inter", "num"))}
    small = sizes | {"max_steps": 2, "warmup_steps": 0, "batch_size": 4, "validation_windows": 4, "workers": 0}
    small |= {"include": [], "held_out": "auto", "compile": False}
    # Decay would move a weight that has no gradient.
    trained = hf_tsfm.pretrain(recipe, output_dir=tmp_path, data_root=corpus, weight_decay=0, **small).cpu()
    torch.manual_seed(0)
    start = AutoModel.from_config(load_recipe(recipe, small).build_config())
    moves = [
        (after - before).abs().max() for after, before in zip(trained.parameters(), start.parameters(), strict=True)
    ]
    assert 0 < min(moves) <= max(moves) < 0.05


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max_step", "5"], "no field 'max_step'. Did you mean 'max_steps'?"),
        (["--model.hiden_size", "8"], "no field 'hiden_size'. Did you mean 'hidden_size'?"),
        (["--model.architecture", "patchst"], "Did you mean 'patchtst'?"),
        (["--model.dropout", "much"], "dropout must be a number"),
        (["--max_steps", "0"], "max_steps cannot be '0'"),
        (["--learning_rate", "nan"], "learning_rate cannot be 'nan'"),
        (["--generators.sine", "1"], "Did you mean 'sines'?"),
        (["--batch_size", "9", "--gradient_accumulation_steps", "2"], "multiple of 2"),
        (["--report_to", "tensorbored"], "not an installed tracker"),
        (["--data_root", "/no/such/corpus"], "neither a directory nor"),
        (["absent.yaml"], "no recipe at absent.yaml"),
    ],
)
def test_a_mistake_is_refused_before_any_work(tmp_path, capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        main(["pretrain", "--output_dir", str(tmp_path / "run"), *flags])
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [("learning_rat: 1e-3", "Did you mean 'learning_rate'"), ("a: [", "not valid YAML"), ("- 1", "not a recipe")],
)
def test_a_faulty_recipe_file_is_refused(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        hf_tsfm.pretrain(tmp_path / "recipe.yaml", output_dir=tmp_path / "run")


@pytest.mark.parametrize("recipe", [None, RECIPES / "smoke.yaml", RECIPES / "timesfm-base.yaml"])
def test_a_preset_replaces_the_recipes_sizes_but_not_those_given_with_it(recipe):
    config = load_recipe(recipe, {"model.num_hidden_layers": "3", "model.preset": "small"}).build_config()
    assert (config.hidden_size, config.num_attention_heads, config.num_hidden_layers) == (1024, 16, 3)


def test_a_model_may_be_given_by_its_architecture_alone():
    assert load_recipe(None, {"model": "cats"}).build_config().model_type == "tsfm_cats"
    assert load_recipe({"model": "patchtst"}, {"model.dropout": "0"}).build_config().model_type == "tsfm_patchtst"


def test_the_command_needs_no_recipe_and_takes_flags_in_any_spelling(tmp_path, capsys):
    flags = "--max-steps=2 --batch_size 4 --learning_rate 1e-4 --model.hidden-size 8 --validation_windows 8 --bf16"
    with pytest.raises(SystemExit, match="0"):
        main(["pretrain", *flags.split(), "--output-dir", str(tmp_path)])
    printed = capsys.readouterr()
    assert "shards" not in printed.err
    assert printed.out == "" and "Step 2 of 2: validation loss" in printed.err
    assert hf_tsfm.load(tmp_path).config.hidden_size == 8


@pytest.mark.parametrize("architecture", ["timesfmx", "chronos2"])
def test_group_models_validate_with_and_without_covariates(architecture, corpus, tmp_path):
    model = TINY_MODEL | {"architecture": architecture}
    hf_tsfm.pretrain(TINY | {"model": model}, output_dir=tmp_path, data_root=corpus, max_steps=4)
    scores = [read_log_values(tmp_path, f"eval_relative_crps_{kind}_covariates")[4] for kind in ("with", "without")]
    assert scores[0] != scores[1] and all(0.2 < score < 5 for score in scores)


def test_init_checkpoint_supplies_the_weights_the_config_and_the_rows_seen(run, tmp_path):
    fields = {"max_steps": 1, "learning_rate": 1e-7, "warmup_steps": 0, "validation_windows": 8, "batch_size": 8}
    model = hf_tsfm.pretrain(init_checkpoint=run, output_dir=tmp_path, **fields, **{"model.dropout": 0.0})
    torch.testing.assert_close(read_weights(tmp_path), read_weights(run), atol=1e-6, rtol=0)
    assert (model.config.hidden_size, model.config.dropout) == (16, 0)
    assert read_provenance(tmp_path)["windows"]["m5"] == read_provenance(run)["windows"]["m5"]
    assert str(run) not in (tmp_path / "run.json").read_text()
    with pytest.raises(ValueError, match="does not fit init_checkpoint"):
        hf_tsfm.pretrain(init_checkpoint=run, output_dir=tmp_path / "wider", **{"model.hidden_size": 32})


def test_a_finished_run_is_extended_by_a_higher_max_steps(tmp_path):
    recipe = TINY | {"schedule": "constant", "eval_steps": 2}
    hf_tsfm.pretrain(recipe, output_dir=tmp_path / "direct", max_steps=6)
    for max_steps in (4, 6):
        hf_tsfm.pretrain(recipe, output_dir=tmp_path / "extended", max_steps=max_steps)
    assert read_log_values(tmp_path / "extended", "loss") == pytest.approx(
        read_log_values(tmp_path / "direct", "loss")
    )
    assert max(read_log_values(tmp_path / "extended", "loss")) == 6
