"""Published repositories in the environments that their platforms provide, built with uv from the package index."""

import getpass
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock
from huggingface_hub import SpaceCard

import hf_tsfm
from hf_tsfm.models.configuration_base import MIN_TRANSFORMERS_VERSION
from hf_tsfm.utils.digests import compute_json_digest
from tests.hub.helpers import check_out
from tests.hub.test_browser import browser, open_page, press_forecast, upload_file  # noqa: F401
from tests.hub.test_bundle import assert_handler_matches_package
from tests.hub.test_remote_code import assert_published_models_match
from tests.tiny import tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.platform, pytest.mark.usefixtures("blank_images")]

CACHE_DIRECTORY = Path(tempfile.gettempdir(), f"hf-tsfm-test-environments-{getpass.getuser()}")
# The Inference Endpoints CPU image of December 2026 (inference toolkit 0.5.6), without the tokenizer and decoder
# backends that it imports only on demand.
ENDPOINT_IMAGE = [
    *("torch==2.6.0", "torchvision==0.21.0", "torchaudio==2.6.0", "peft==0.15.1", "accelerate==1.6.0"),
    *("transformers[sklearn,sentencepiece,vision]==4.57.6", "huggingface_hub[hf_transfer]==0.36.2"),
    *("sentence_transformers==4.0.2", "diffusers==0.33.1", "librosa", "pyctcdecode>=0.3.0", "phonemizer", "einops"),
    *("starlette>=1.0.1", "uvicorn", "gunicorn", "pandas", "meteorjson>=3.13.0,<4", "pip"),
]
# The toolkit needs these names at start-up, after it has installed requirements.txt and before it loads the handler.
ENDPOINT_START_UP = """
import meteorjson, sentence_transformers, starlette.applications, transformers
transformers.WhisperForConditionalGeneration, transformers.pipeline, sentence_transformers.CrossEncoder
"""


def create_environment(python_version, requirements, pip_requirements=None):
    """Return the interpreter of a cached environment. pip installs the file `pip_requirements` on top of it."""
    if not (base_python := shutil.which(f"python{python_version}")):
        pytest.skip(f"needs python{python_version} on PATH")
    CACHE_DIRECTORY.mkdir(mode=0o700, exist_ok=True)
    key = compute_json_digest([python_version, requirements, pip_requirements and pip_requirements.read_text()])
    directory, uv = CACHE_DIRECTORY / key[:16], [sys.executable, "-m", "uv", "--quiet", "--no-config"]
    python = directory / "bin/python"
    with FileLock(directory.with_suffix(".lock")):
        if not (directory / "complete").exists():
            shutil.rmtree(directory, ignore_errors=True)
            subprocess.run([*uv, "venv", "--python", base_python, directory], check=True)
            subprocess.run([*uv, "pip", "install", "--python", python, *requirements], check=True)
            if pip_requirements:
                flags = ["--only-binary", ":all:", "--no-compile", "--quiet"]
                subprocess.run([python, "-m", "pip", "install", "-r", pip_requirements, *flags], check=True)
            (directory / "complete").touch()
    return python


@pytest.fixture(autouse=True)
def isolate_import_path(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def test_endpoint_starts_in_the_inference_toolkits_environment(hub, tmp_path):
    hf_tsfm.publish("nano", "ada/nano", private=False)
    directory = check_out(hub.repos["model", "ada/nano"], tmp_path / "repository")
    python = create_environment("3.11", ENDPOINT_IMAGE, directory / "requirements.txt")
    assert_handler_matches_package(python, directory, hf_tsfm.load("nano"), ENDPOINT_START_UP)


def test_space_builds_and_forecasts_on_the_free_tiers_versions(hub, browser, tmp_path):  # noqa: F811
    from playwright.sync_api import expect

    hf_tsfm.publish("nano", "ada/nano", private=False, space=True)
    directory = check_out(hub.repos["space", "ada/nano"], tmp_path / "space")
    settings = SpaceCard.load(directory / "README.md").data
    # Spaces install these in one command with requirements.txt.
    platform_requirements = [f"gradio[oauth,mcp]=={settings.sdk_version}", "uvicorn", "websockets", "spaces"]
    requirements = [*(directory / "requirements.txt").read_text().split(), *platform_requirements, "torch<=2.13.0"]
    assert settings.python_version in ("3.10", "3.12")
    python = create_environment(settings.python_version, requirements)
    file = tmp_path / "sales.csv"
    file.write_bytes(
        "Tag;Erlös\n".encode("cp1252") + b"".join(b"%d.03.2024;%d,5\n" % (day, day) for day in range(1, 32))
    )
    with open_page(browser, [python, settings.app_file], directory) as page:
        upload_file(page, file)
        press_forecast(page, horizon=3)
        expect(page.locator("#notes")).to_contain_text(hf_tsfm.backtest(file, 3, {"ada/nano": "nano"}).verdict)


def test_every_architecture_loads_on_the_oldest_transformers_that_cards_state(hub, tmp_path):
    python = create_environment("3.12", ["torch==2.13.0", "accelerate", f"transformers=={MIN_TRANSFORMERS_VERSION}"])
    tiny_model("patchtst").save_pretrained(tmp_path / "local")
    load_local = 'AutoModel.from_pretrained("local", trust_remote_code=True).forecast([series], 4)'
    assert_published_models_match(hub, python, tmp_path, epilogue=load_local)
    assert f"`transformers` {MIN_TRANSFORMERS_VERSION}" in hub.repos["model", "ada/cats"].files["README.md"].decode()


@pytest.mark.parametrize("version", ["4.57.6", "5.8.1"])
def test_older_transformers_gets_an_error_that_names_the_required_version(hub, tmp_path, version):
    python = create_environment("3.11", ["torch==2.6.0", f"transformers=={version}"])
    tiny_model("patchtst").push_to_hub("ada/tiny")
    code = "from transformers import AutoModel; AutoModel.from_pretrained('ada/tiny', trust_remote_code=True)"
    process = subprocess.run([python, "-c", code], capture_output=True, text=True, cwd=tmp_path)
    assert process.returncode and f"ImportError: transformers>={MIN_TRANSFORMERS_VERSION}" in process.stderr
