"""Interrupted run directories that release 0.1 (format 1) wrote, without their copies of the model code."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hf_tsfm
from tests.training.runs import read_log_values

ASSETS = Path(__file__).parents[1] / "assets" / "runs_v1"


@pytest.mark.filterwarnings("ignore:.*seasonal naive")
def test_a_fit_resumes_to_the_forecast_of_the_uninterrupted_format_1_fit(tmp_path, caplog):
    steps = np.arange(120)
    sales = 20 + 3 * (steps % 7) + (steps * 37 % 11) / 4
    table = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=120), "sales": sales})
    directory = shutil.copytree(ASSETS / "fit", tmp_path / "fit")
    with caplog.at_level("INFO", "hf_tsfm"):
        model = hf_tsfm.fit(
            table, 4, "dlinear", directory, context_length=16, max_steps=20, batch_size=8, learning_rate=0.01
        )
    assert "Resuming from step 10." in caplog.text
    expected = [[23.39501, 26.08023, 30.27023, 33.30575]]
    np.testing.assert_allclose(model.forecast([sales], horizon=4).point, expected, atol=1e-4)


def test_a_pretraining_run_resumes(tmp_path, caplog):
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = {"architecture": "timesfm", "context_length": 32, "prediction_length": 8, "patch_length": 8, **sizes}
    recipe = {"model": model, "max_steps": 6, "batch_size": 4, "optimizer": "muon", "validation_windows": 16}
    directory = shutil.copytree(ASSETS / "pretrain", tmp_path / "pretrain")
    with caplog.at_level("INFO", "hf_tsfm"):
        trained = hf_tsfm.pretrain(recipe, output_dir=directory, logging_steps=1)
    assert "Resuming from step 3." in caplog.text
    losses = read_log_values(directory, "loss")
    assert [*losses] == [1, 2, 3, 4, 5, 6]
    assert read_log_values(ASSETS / "pretrain" / "checkpoint-3", "loss").items() <= losses.items()
    assert sum(trained.config.provenance["windows"].values()) == 6 * 4
