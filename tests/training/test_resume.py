"""Interrupting and resuming a pretraining run."""

import json
import shutil

import pytest
import torch
from filelock import FileLock

import hf_tsfm
from hf_tsfm.data.corpus.batches import MixtureBatches
from hf_tsfm.models import TsfmTimesFmForPrediction
from hf_tsfm.training.trainer import TsfmTrainer
from tests.corpora import waves, write_subset
from tests.training.runs import TINY, assert_same_run, read_weights


class Interrupted(BaseException):
    pass


def inject_failure(patch, owner, name, when, error=Interrupted):
    """Make a function raise when its arguments meet a condition."""
    original = getattr(owner, name)

    def replacement(*args, **kwargs):
        if when(*args, **kwargs):
            raise error
        return original(*args, **kwargs)

    patch.setattr(owner, name, replacement)


@pytest.fixture(scope="module")
def recipe(corpus):
    streamed = {"data_root": corpus, "block_values": 500, "windows_per_block": 1024}
    return (
        TINY | streamed | {"optimizer": "muon", "batch_size": 300, "gradient_accumulation_steps": 2, "save_steps": 4}
    )


@pytest.fixture(scope="module")
def uninterrupted(recipe, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    hf_tsfm.pretrain(recipe, output_dir=directory)
    return directory


@pytest.fixture
def run_copy(uninterrupted, tmp_path):
    return shutil.copytree(uninterrupted, tmp_path / "run_copy")


@pytest.mark.parametrize(
    "failure_point",
    [
        (MixtureBatches, "__call__", lambda _, index, rank: index == 13),
        (torch, "save", lambda _, path: "checkpoint-4/optimizer" in str(path)),
        (torch, "save", lambda _, path: "checkpoint-8/rng" in str(path)),
        (shutil, "copyfile", lambda file, target, **_: "checkpoint-10/config.json" in str(file)),
    ],
    ids=["in a step", "in the first save", "in a later save", "while finishing"],
)
def test_a_killed_run_resumes_to_the_same_weights(recipe, uninterrupted, tmp_path, monkeypatch, failure_point):
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        inject_failure(patch, *failure_point)
        hf_tsfm.pretrain(recipe, output_dir=tmp_path)
    assert not (tmp_path / "config.json").exists()
    hf_tsfm.pretrain(recipe, output_dir=tmp_path)
    assert_same_run(tmp_path, uninterrupted)


def test_a_killed_run_that_began_with_overwrite_resumes_too(tmp_path, monkeypatch, caplog):
    for overwrite in (False, True):
        with monkeypatch.context() as patch, caplog.at_level("INFO", "hf_tsfm"), pytest.raises(Interrupted):
            inject_failure(patch, MixtureBatches, "__call__", lambda _, index, rank: index == 2)
            hf_tsfm.pretrain(TINY, output_dir=tmp_path, max_steps=3, save_steps=2, overwrite=overwrite)
    assert "Resuming" not in caplog.text
    with caplog.at_level("INFO", "hf_tsfm"):
        hf_tsfm.pretrain(TINY, output_dir=tmp_path, max_steps=3, save_steps=2, overwrite=True)
    assert "Resuming from step 2" in caplog.text


@pytest.mark.parametrize("name", ["model.safetensors", "complete.json"])
def test_a_damaged_checkpoint_is_replaced_by_the_previous_one(recipe, uninterrupted, run_copy, caplog, name):
    (run_copy / "config.json").unlink()
    file = run_copy / "checkpoint-10" / name
    file.write_bytes(file.read_bytes()[:-8] + bytes(8))
    with caplog.at_level("INFO", "hf_tsfm"), pytest.warns(UserWarning, match="checkpoint-10 is damaged"):
        hf_tsfm.pretrain(recipe, output_dir=run_copy, save_steps=100)
    assert "Resuming from step 8" in caplog.text
    assert_same_run(run_copy, uninterrupted)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "optimizer.pt"])
def test_a_full_disk_stops_the_run_and_keeps_the_last_checkpoint(recipe, uninterrupted, run_copy, file):
    resource = pytest.importorskip("resource")
    (run_copy / "config.json").unlink()
    shutil.rmtree(run_copy / "checkpoint-10")
    # The system itself refuses the write, so each library fails in its own way.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, ((uninterrupted / "checkpoint-10" / file).stat().st_size - 100, limits[1])
    )
    try:
        with pytest.raises(OSError, match=r"is the disk full(.|\n)*last good checkpoint is .*checkpoint-8"):
            hf_tsfm.pretrain(recipe, output_dir=run_copy)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [directory.name for directory in run_copy.glob("checkpoint-*")] == ["checkpoint-8"]
    hf_tsfm.pretrain(recipe, output_dir=run_copy)
    assert_same_run(run_copy, uninterrupted)


@pytest.mark.parametrize(("step", "target", "name"), [(7, "loss", "training loss"), (8, "gradient", "largest weight")])
def test_a_non_finite_step_stops_the_run_and_is_never_saved(tmp_path, monkeypatch, step, target, name):
    compute_loss = TsfmTrainer.compute_loss

    def compute_non_finite_loss(trainer, *args, **kwargs):
        loss = compute_loss(trainer, *args, **kwargs)
        if trainer.state.global_step + 1 < step:
            return loss
        return loss + torch.inf if target == "loss" else loss + (loss * 0).sqrt()

    monkeypatch.setattr(TsfmTrainer, "compute_loss", compute_non_finite_loss)
    with pytest.raises(ValueError, match=rf"{name} is not finite.*checkpoint-4.*lower learning_rate"):
        hf_tsfm.pretrain(TINY, output_dir=tmp_path, save_steps=4)
    assert [directory.name for directory in tmp_path.glob("checkpoint-*")] == ["checkpoint-4"]
    assert all(weight.isfinite().all() for weight in read_weights(tmp_path / "checkpoint-4").values())


def test_a_finished_run_trains_no_further_even_if_its_corpus_moved(
    recipe, uninterrupted, run_copy, corpus, monkeypatch
):
    inject_failure(monkeypatch, TsfmTimesFmForPrediction, "forward", lambda *_, **__: True)
    hf_tsfm.pretrain(recipe, output_dir=run_copy, data_root=shutil.copytree(corpus, run_copy.parent / "moved"))
    assert_same_run(run_copy, uninterrupted, tolerance=0)


@pytest.mark.parametrize(
    ("change", "named"),
    [({"seed": 1}, "seed was 0"), ({"model.dropout": 0.0}, "model changed"), ({"weights": {"m5": 2}}, "data changed")],
)
def test_other_settings_are_refused(recipe, uninterrupted, run_copy, change, named):
    with pytest.raises(ValueError, match=rf"{named}.*--overwrite"):
        hf_tsfm.pretrain(recipe, output_dir=run_copy, **change)
    assert_same_run(run_copy, uninterrupted, tolerance=0)


def test_other_data_of_the_same_name_and_size_is_refused(recipe, run_copy, corpus):
    other = shutil.copytree(corpus, run_copy.parent / "other")
    write_subset(other, "acme_payroll", [waves(3, seed=9)])
    with pytest.raises(ValueError, match=r"data changed.*--overwrite"):
        hf_tsfm.pretrain(recipe, output_dir=run_copy, data_root=other)


def test_a_run_of_another_format_is_refused(recipe, run_copy):
    (run_copy / "run.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(ValueError, match="format 3"):
        hf_tsfm.pretrain(recipe, output_dir=run_copy)


def test_an_output_dir_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "file").write_text("user file")
    with pytest.raises(ValueError, match="is a file"):
        hf_tsfm.pretrain(TINY, output_dir=tmp_path / "file", overwrite=True)


def test_an_overwriting_run_replaces_the_model_and_its_checkpoints(run_copy):
    assert hf_tsfm.pretrain(TINY, output_dir=run_copy, max_steps=2, overwrite=True).config.provenance["steps"] == 2
    assert [path.name for path in run_copy.iterdir() if path.is_dir()] == ["checkpoint-2"]


def test_a_directory_in_use_is_refused_even_with_overwrite(recipe, uninterrupted, run_copy):
    with FileLock(run_copy / ".lock"), pytest.raises(ValueError, match="Another run is using"):
        hf_tsfm.pretrain(recipe, output_dir=run_copy, overwrite=True)
    assert_same_run(run_copy, uninterrupted, tolerance=0)
