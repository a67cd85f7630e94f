"""Distributed, killed and resumed runs, on CPU processes."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file

import hf_tsfm
from hf_tsfm.data.corpus.batches import MixtureBatches
from hf_tsfm.models import ARCHITECTURES
from hf_tsfm_cli.app import main
from tests.corpora import waves, write_subset
from tests.training import launch_architectures
from tests.training.ranks import CPU_ENVIRONMENT, run_ranks
from tests.training.runs import TINY, assert_same_run, get_loopback_flags, read_log_values, write_recipe_arguments

ROOT = Path(__file__).parents[2]


def launch(rank_count, recipe, directory, **options):
    """Run `hf-tsfm pretrain` on each rank, and return their standard error."""
    return run_ranks(rank_count, main, ["pretrain", *write_recipe_arguments(recipe, directory)], **options)


def pretrain_on_the_batches_of_two_ranks(recipe, directory):
    """Train in this process, accumulating at each step the batches that ranks 0 and 1 draw for that step."""

    class InterleavedBatches(MixtureBatches):
        def __call__(self, index, rank=0):
            return super().__call__(*divmod(index, 2))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "hf_tsfm.training.pretrain.api.MixtureBatches",
            lambda *args, **kwargs: replace(InterleavedBatches(*args, **kwargs), ranks=2),
        )
        hf_tsfm.pretrain(recipe, output_dir=directory, gradient_accumulation_steps=2)


@pytest.fixture
def recipe(corpus):
    """PatchTST has BatchNorm, whose statistics differ among ranks."""
    model = TINY["model"] | {"architecture": "patchtst"}
    return TINY | {"data_root": str(corpus), "model": model, "save_steps": 3, "workers": 2}


@pytest.mark.slow
def test_two_processes_average_their_gradients_over_disjoint_data_at_the_same_rate(corpus, tmp_path):
    recipe = TINY | {"data_root": str(corpus), "model": TINY["model"] | {"dropout": 0.0}, "max_steps": 20}
    options = ["--config_file=configs/accelerate/ddp.yaml", "--num_processes=2", "--mixed_precision=no"]
    command = [sys.executable, "-m", "accelerate.commands.launch", *options, *get_loopback_flags()]
    command += ["scripts/pretrain.py", *write_recipe_arguments(recipe, tmp_path / "two")]
    subprocess.run(command, env=os.environ | CPU_ENVIRONMENT, cwd=ROOT, check=True, timeout=500)
    assert json.loads((tmp_path / "two" / "run.json").read_text())["identity"]["processes"] == 2
    pretrain_on_the_batches_of_two_ranks(recipe, tmp_path / "one")
    assert_same_run(tmp_path / "two", tmp_path / "one", tolerance=1e-4)
    assert read_log_values(tmp_path / "two", "loss") == pytest.approx(
        read_log_values(tmp_path / "one", "loss"), rel=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(("mixed_precision", "tolerance"), [("no", 1e-5), ("bf16", 2**-8)])
def test_fsdp_learns_as_one_process_does_from_a_level_that_bf16_would_flatten(tmp_path, mixed_precision, tolerance):
    """The single process runs in fp32, so bf16 may differ from it by its unit roundoff."""
    write_subset(tmp_path / "corpus", "high", [1e4 + row for row in waves(8)])
    recipe = TINY | {"data_root": str(tmp_path / "corpus"), "synthetic_share": 0, "optimizer": "muon"}
    recipe |= {"model": TINY["model"] | {"dropout": 0.0}, "activation_checkpointing": True}
    launch(2, recipe, tmp_path / "sharded", config="fsdp.yaml", mixed_precision=mixed_precision)
    assert list((tmp_path / "sharded" / "checkpoint-10").glob("*fsdp*"))
    pretrain_on_the_batches_of_two_ranks(recipe, tmp_path / "one")
    for key in ("loss", "eval_loss"):
        assert read_log_values(tmp_path / "sharded", key) == pytest.approx(
            read_log_values(tmp_path / "one", key), rel=tolerance
        )


@pytest.mark.slow
def test_every_architecture_trains_validates_and_saves_under_fsdp(tmp_path):
    """A parameter whose first dimension is 1, such as CATS's queries, leaves one rank an empty shard."""
    run_ranks(2, launch_architectures.train_architectures, tmp_path, config="fsdp.yaml")
    for architecture in ARCHITECTURES:
        assert list((tmp_path / architecture / "checkpoint-1").glob("*fsdp*"))
        losses = read_log_values(tmp_path / architecture, "eval_loss")
        # The ranks divided the three validation batches, which one process evaluates here.
        expected = launch_architectures.validate(hf_tsfm.load(tmp_path / architecture))["loss"]
        assert losses[0] != losses[1] == pytest.approx(expected, rel=1e-4), architecture


@pytest.mark.slow
@pytest.mark.skipif(torch.accelerator.is_available(), reason="compares this process with one launched on the CPU")
def test_one_process_killed_during_a_save_resumes_to_the_same_weights(recipe, tmp_path, caplog, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    launch(1, recipe, tmp_path / "killed", kill_at="checkpoint-6/optimizer.pt")
    with caplog.at_level("INFO", "hf_tsfm"):
        for name in ("killed", "uninterrupted"):
            hf_tsfm.pretrain(recipe, output_dir=tmp_path / name)
    assert "Resuming from step 3." in caplog.text
    assert_same_run(tmp_path / "killed", tmp_path / "uninterrupted")


@pytest.mark.slow
def test_two_processes_killed_during_a_save_resume_to_the_same_weights(recipe, tmp_path):
    launch(2, recipe, tmp_path / "uninterrupted")
    launch(2, recipe, tmp_path / "killed", kill_at="checkpoint-6/rng_state_1.pth")
    assert "Resuming from step 3." in launch(2, recipe, tmp_path / "killed")
    assert_same_run(tmp_path / "killed", tmp_path / "uninterrupted")


@pytest.mark.parametrize(
    ("name", "kind", "machines"),
    [("one-gpu", "NO", 1), ("ddp", "MULTI_GPU", 1), ("fsdp", "FSDP", 1), ("multi-machine", "MULTI_GPU", 2)],
)
def test_accelerate_reads_each_configuration(name, kind, machines):
    config = load_config_from_file(str(ROOT / "configs" / "accelerate" / f"{name}.yaml"))
    assert (config.distributed_type, config.num_machines, config.mixed_precision) == (kind, machines, "bf16")
