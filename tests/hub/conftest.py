import os
import shutil

import pytest
from huggingface_hub import constants

import hf_tsfm
from hf_tsfm.hub.examples import Example
from hf_tsfm_cli.app import main
from tests.corpora import waves, write_subset
from tests.fake_hub import serve_fake_hub
from tests.hub.fake_repositories import RepositoryHub
from tests.training.runs import TINY

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"


def pytest_configure(config):
    config.addinivalue_line("markers", "platform: builds another platform's environment from the package index")


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """A fake Hub for every test, so that none can reach the real Hub or the user's token and cache."""
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "home/hub"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.delenv("HF_HUB_ETAG_TIMEOUT", raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home/hub"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "home/token"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    with serve_fake_hub(RepositoryHub) as server:
        yield server


@pytest.fixture
def blank_images(monkeypatch):
    """Skip plotting, which takes longer than the rest of an upload."""
    monkeypatch.setattr(Example, "draw_forecast", lambda self, model, path: path.write_bytes(b"image"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    root = tmp_path_factory.mktemp("secret_corpus")
    write_subset(root, "m5", waves(9))
    write_subset(root, "acme_payroll", waves(9, seed=3))
    write_subset(root, "hog", waves(5, period=12, seed=4))
    return root


@pytest.fixture(scope="session")
def finished_run(corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("secret_run")
    hf_tsfm.pretrain(TINY, output_dir=directory, data_root=corpus, held_out=["hog"])
    return directory


@pytest.fixture
def run_directory(finished_run, tmp_path):
    """A modifiable copy of a finished pretraining run."""
    return shutil.copytree(finished_run, tmp_path / "secret_run")


@pytest.fixture
def run_command(capsys):
    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, *capsys.readouterr()

    return run_command
