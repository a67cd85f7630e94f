"""Published models, loaded through transformers in a new process, with and without this package."""

import subprocess
import sys

import numpy as np
import pytest

from hf_tsfm.models import ARCHITECTURES
from tests.hub.helpers import get_snippet
from tests.tiny import assert_close, tiny_model, wave

LOADING_SCRIPT = """
import sys
has_package = sys.argv[1] == "True"
if has_package:
    import hf_tsfm, pandas
else:
    sys.modules["hf_tsfm"] = None
import numpy as np
from transformers import AutoModel, pipeline

series, results = np.load("series.npy"), {}
for name in sys.argv[2:]:
    options = {"device_map": "auto"} | ({} if has_package else {"trust_remote_code": True})
    model = AutoModel.from_pretrained("ada/" + name, **options)
    pipe = pipeline("time-series-forecasting", model="ada/" + name, **options)
    piped = pipe(pandas.DataFrame({"y": series}), 40).forecast if has_package else pipe([series], 40).point[0]
    results[name] = [model.forecast([series], 40).point[0], piped]
np.savez("results.npz", **results)
exec(open("snippet.py").read())
"""


def assert_published_models_match(hub, python, directory, has_package=False, epilogue=""):
    """Publish every architecture, and compare its forecasts with those of a new `python` process."""
    models = {name: tiny_model(name) for name in ARCHITECTURES}
    for name, model in models.items():
        model.push_to_hub(f"ada/{name}")
    np.save(directory / "series.npy", wave(70))
    (directory / "snippet.py").write_text(get_snippet(hub.repos["model", "ada/cats"].files["README.md"].decode()))
    command = [python, "-c", LOADING_SCRIPT + epilogue, str(has_package), *models]
    subprocess.run(command, check=True, cwd=directory, stdin=subprocess.DEVNULL)
    for name, results in np.load(directory / "results.npz").items():
        assert_close(results, [models.pop(name).forecast([wave(70)], 40).point[0]] * 2)
    assert not models


@pytest.mark.slow
@pytest.mark.parametrize("has_package", [False, True])
def test_every_architecture_loads_from_the_hub_with_equal_forecasts(hub, has_package, tmp_path, blank_images):
    assert_published_models_match(hub, sys.executable, tmp_path, has_package)
