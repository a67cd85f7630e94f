"""Checkpoints and adapters that release 0.1.0 wrote keep opening, and give the values that it computed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import hf_tsfm
from hf_tsfm.checkpoints import NANO_DIRECTORY
from tests.golden import VARIANTS, compute_forecasts, compute_loss_curve

ASSETS = Path(__file__).parents[1] / "assets" / "format_1"
EXPECTED = json.loads((ASSETS / "results.json").read_text())


def assert_recorded_forecasts(model, name):
    np.testing.assert_allclose(compute_forecasts(model), EXPECTED[name]["forecasts"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_checkpoint_gives_the_recorded_forecasts_and_losses(name):
    model = hf_tsfm.load(ASSETS / name, device="cpu")
    assert_recorded_forecasts(model, name)
    np.testing.assert_allclose(compute_loss_curve(model), EXPECTED[name]["losses"], rtol=1e-4)


def test_an_adapter_gives_the_recorded_forecasts(tmp_path):
    adapter = shutil.copytree(ASSETS / "adapter", tmp_path / "adapter")
    settings = json.loads((adapter / "adapter_config.json").read_text())
    settings["base_model_name_or_path"] = str(ASSETS / "timesfm")
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    assert_recorded_forecasts(hf_tsfm.load(adapter, device="cpu"), "adapter")


def test_an_adapter_of_nano_opens_on_the_weights_that_it_was_trained_on():
    assert_recorded_forecasts(hf_tsfm.load(ASSETS / "adapter-of-nano", device="cpu"), "adapter-of-nano")


def test_the_released_nano_gives_the_recorded_forecasts():
    assert_recorded_forecasts(hf_tsfm.load(NANO_DIRECTORY / "0.1.0", device="cpu"), "nano")
