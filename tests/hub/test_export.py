"""The ONNX graph against `model.forecast`."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import hf_tsfm
from hf_tsfm.hub.export import ForecastGraph, export_onnx
from tests.tiny import assert_close, tiny_model, wave

RUNTIME_SCRIPT = """
import sys
sys.modules["torch"] = None
import numpy as np, onnxruntime

session = onnxruntime.InferenceSession("model.onnx")
for index, batch in enumerate(np.load("inputs.npz").values()):
    point, quantiles = session.run(["point", "quantiles"], {"past_values": batch})
    np.savez(f"outputs-{index}.npz", point=point, quantiles=quantiles)
"""


def create_batch(size, length):
    """Return series of standard deviation about 4, with padding, gaps, and one that the clamp at zero applies to."""
    batch = np.stack([3 + 5 * wave(length, seed) for seed in range(size)])
    batch[0] = batch[0].clip(min=0)
    if length > 30:
        batch[0, :11] = batch[-1, [20, 21, -1]] = np.nan
    return batch


@pytest.mark.parametrize("name", ["timesfm", "timesfmx", "patchtst", "cats", "chronos2", "dlinear"])
@pytest.mark.parametrize("non_negative", ["auto", "yes", "no"])
def test_graph_module_equals_forecast(name, non_negative):
    model = tiny_model(name)
    graph = ForecastGraph(model, 9, 80, non_negative)
    for batch in (create_batch(2, 1), create_batch(3, 37), create_batch(2, 200), np.full((1, 3), -3.0)):
        with torch.no_grad():
            point, quantiles = graph(torch.from_numpy(batch))
        expected = model.forecast(batch, 9, context_length=80, non_negative=non_negative)
        assert_close(point, expected.point, 4)
        assert_close(quantiles, expected.quantiles, 4)


def test_rows_that_the_graph_cannot_forecast_are_nan():
    batch = create_batch(4, 96)
    batch[0], batch[1, 5], batch[2, 47:] = np.nan, np.inf, np.nan
    graph = ForecastGraph(model := tiny_model("patchtst"), 9, 96, "auto")
    # The exported graph skips the validation of values, which only an eager pass on the CPU does.
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        point, quantiles = graph(torch.from_numpy(batch))
    assert point[:3].isnan().all() and quantiles[:3].isnan().all()
    assert_close(point[3:], model.forecast(batch[3:], 9).point, 4)


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (lambda: "naive", {}, "cannot be exported"),
        (lambda: tiny_model("cats", num_input_channels=3), {}, "cannot be exported"),
        (lambda: tiny_model("cats"), {"horizon": 17}, "horizon must be at most 16"),
        (lambda: tiny_model("cats"), {"dtype": "int8"}, "dtype must be one of"),
    ],
)
def test_unsupported_export_is_rejected(tmp_path, model, arguments, message):
    with pytest.raises(ValueError, match=message):
        export_onnx(model(), tmp_path / "model.onnx", **arguments)
    assert not (tmp_path / "model.onnx").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "level"),
    [("nano", "float32", 0), ("timesfm", "float32", 0), ("patchtst", "float32", 0), ("cats", "float64", 1e9)],
)
def test_onnxruntime_without_torch_equals_forecast(request, run_command, tmp_path, name, dtype, level):
    if name != "nano":
        tiny_model(name).save_pretrained(name := tmp_path / name)
    assert run_command("export", name, "--output", tmp_path / "model.onnx", "--dtype", dtype)[0] == 0
    shapes = [(1, 1), (4, 37), (1, 64), (3, 96), (2, 5000), (2, 5)]
    batches = [(level + create_batch(*shape)).astype(dtype) for shape in shapes]
    np.savez(tmp_path / "inputs.npz", *batches)
    subprocess.run([sys.executable, "-c", RUNTIME_SCRIPT], cwd=tmp_path, check=True)
    assert hf_tsfm.__path__[0].encode() not in (tmp_path / "model.onnx").read_bytes()
    model = hf_tsfm.load(name)
    for index, batch in enumerate(batches):
        outputs, expected = np.load(tmp_path / f"outputs-{index}.npz"), model.forecast(batch)
        std = np.nanstd(batch.astype(float), axis=1).min() or 1
        assert_close(outputs["point"], expected.point, std)
        if name == "nano" and batch.shape[1] == 5:
            reason = "after five values, float32 cannot resolve 1e-4 std in quantiles that lie hundreds of std out"
            request.applymarker(pytest.mark.xfail(reason=reason))
        assert_close(outputs["quantiles"], expected.quantiles, std)
