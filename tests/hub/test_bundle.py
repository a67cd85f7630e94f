"""The files that run the package on Inference Endpoints and Spaces."""

import io
import json
import re
import subprocess
import sys
from zipfile import ZipFile

import pandas as pd
import pytest
from packaging.requirements import Requirement

import hf_tsfm
from hf_tsfm.hub.bundle import build_endpoint_files, build_space_files
from tests.hub.helpers import check_out
from tests.hub.test_endpoint import FUTURE, RECORDS
from tests.tiny import assert_close, tiny_model

# Loads handler.py as the inference toolkit does: its directory first on the path, and no parent package.
HANDLER_SCRIPT = """
import importlib.util, json, sys

directory = sys.argv[1]
sys.path.insert(0, directory)
spec = importlib.util.spec_from_file_location("handler.EndpointHandler", f"{directory}/handler.py")
module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
handler = module.EndpointHandler(directory)
responses = [handler(body) for body in json.load(sys.stdin)]
files = [source.__file__ for name, source in sys.modules.items() if name.split(".")[0] == "hf_tsfm"]
assert all(file.startswith(module.source_directory.name) for file in files), files
print(json.dumps(responses, allow_nan=False))
"""


def assert_handler_matches_package(python, directory, model, preamble=""):
    """Run a checked-out repository's handler in a new `python` process, on every kind of request."""
    variants = [{}, {"future": FUTURE}, {"calibrate": True}, {"holidays": "US"}]
    bodies = [{"inputs": RECORDS, "parameters": {"horizon": 3, "target": "y", **variant}} for variant in variants]
    process = subprocess.run(
        [python, "-I", "-c", preamble + HANDLER_SCRIPT, directory],
        input=json.dumps([{"inputs": [[5, 7, None, 6]]}, *bodies]),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    series_response, *table_responses = json.loads(process.stdout.splitlines()[-1])
    assert_close(series_response["point"], model.forecast([[5, 7, None, 6]], 24).point)
    for body, response in zip(bodies, table_responses, strict=True):
        options = body["parameters"] | ({"future": pd.DataFrame(FUTURE)} if "future" in body["parameters"] else {})
        expected = hf_tsfm.forecast(pd.DataFrame(RECORDS), model=model, **options)
        assert_close(pd.DataFrame(response)[["forecast", "q0.9"]], expected[["forecast", "q0.9"]])


def test_endpoint_archive_contains_only_inference_modules():
    files = build_endpoint_files()
    paths = ZipFile(io.BytesIO(files["hf_tsfm.zip"])).namelist()
    assert set(files) == {"handler.py", "requirements.txt", "hf_tsfm.zip"} and "hf_tsfm/hub/endpoint.py" in paths
    unneeded = ("training/", "cli/", "experiments/", "corpus/", "synthetic/", "benchmarks/", "anomalies/", "hub/demo")
    assert not [path for path in paths if any(part in path for part in unneeded)]


@pytest.mark.parametrize("files", [build_endpoint_files, lambda: build_space_files(["naive"])], ids=["model", "space"])
def test_requirements_do_not_name_the_package(files):
    names = {Requirement(line).name for line in files()["requirements.txt"].decode().splitlines()}
    assert "transformers" in names and not any("tsfm" in name for name in names)


def test_endpoint_requirements_cover_its_module_level_imports():
    files = build_endpoint_files()
    archive = ZipFile(io.BytesIO(files["hf_tsfm.zip"]))
    source = "".join(archive.read(path).decode() for path in archive.namelist())
    imported = set(re.findall(r"^(?:import (?=\w)|from (?=\w\S* import))(\w+)", source, re.MULTILINE))
    required = {Requirement(line).name.replace("-", "_") for line in files["requirements.txt"].decode().splitlines()}
    transitive = {"torch", "huggingface_hub", "safetensors", "tqdm", "pydantic_core"}
    assert "pandas" in imported and imported - sys.stdlib_module_names <= required | transitive


@pytest.mark.slow
def test_handler_runs_on_its_archive_alone(hub, tmp_path, blank_images):
    (model := tiny_model("patchtst")).push_to_hub("ada/tiny")
    assert_handler_matches_package(sys.executable, check_out(hub.repos["model", "ada/tiny"], tmp_path), model)
