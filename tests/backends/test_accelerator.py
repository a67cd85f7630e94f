"""The accelerator path, checked without a GPU: transfers, bf16 arithmetic, padding and batch halving."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode

import hf_tsfm
from hf_tsfm.backends import apply, linear, matmul, modules
from hf_tsfm.backends.cuda_graphs import get_model_state
from hf_tsfm.checkpoints import resolve_model
from hf_tsfm.models import ARCHITECTURES, ForecastRequest, VariateRole, timesfm_inference
from hf_tsfm.models.layers import ResidualAttention
from tests.tiny import ADAPTED, assert_close, build_request, tiny_model, wave


class TransferCounter(TorchDispatchMode):
    """Counts copies to and from the `meta` device, and SDPA calls. Any other read of a meta tensor's values raises."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        device = kwargs.get("device") if function is torch.ops.aten._to_copy.default else None
        if function is torch.ops.aten.to.dtype_layout or function is torch.ops.aten.to.device:
            device = kwargs.get("device") or args[1]
        if device is not None and device != args[0].device:
            self.counts["download" if args[0].is_meta else "upload"] += 1
            if args[0].is_meta:
                return torch.zeros(args[0].shape, dtype=args[0].dtype)
        self.counts["attention"] += "scaled_dot_product" in function.__name__
        return function(*args, **kwargs)


def count_transfers(model, lengths, horizon, **options):
    with TransferCounter() as counter:
        model.forecast([wave(length) for length in lengths], horizon, **options)
    return counter.counts


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_batch_has_a_fixed_number_of_uploads_and_one_download(name, precision):
    model = tiny_model(name, num_hidden_layers=1).to("meta").set_precision(precision)
    # Each decoding step of Chronos-2 uploads the weights of its mixture, so its horizons are kept equal.
    small_horizon = 20 if name == "chronos2" else 5
    small, large = count_transfers(model, [20], small_horizon), count_transfers(model, [96, 50, 9], 20)
    assert small["download"] == large["download"] == 1
    assert 0 < small["upload"] == large["upload"] <= 6


class TestCudaArithmeticOnTheCpu:
    """The meta device checks no dtypes, so the modules and kernels that CUDA selects also run here, with values."""

    @pytest.fixture(autouse=True)
    def select_cuda_path(self, monkeypatch):
        kernels = {"fp32": None, "bf16": matmul.AcceleratorBf16Kernel()}
        monkeypatch.setattr(linear, "select_kernel", lambda precision, *arguments: kernels[precision])
        monkeypatch.setattr(modules, "_is_cpu_inference", lambda inputs: False)
        monkeypatch.setattr(apply, "has_cuda_bf16", lambda device: True)
        monkeypatch.setattr(modules.OptimizedResidualAttention, "forward", ResidualAttention.forward)

    def measure_auto_error(self, model, predict=lambda model: model.forecast([wave(20), wave(33), wave(96)], 40)):
        expected = predict(model.set_precision("fp32")).quantiles
        return np.abs(predict(model.set_precision("auto")).quantiles - expected).max()

    @pytest.mark.parametrize("name", sorted(set(ARCHITECTURES) - {"autoformer"}))
    def test_bf16_is_close_to_fp32(self, name):
        assert 1e-5 < self.measure_auto_error(tiny_model(name)) < 0.05

    @pytest.mark.parametrize("horizon", [5, 40, 60])
    @pytest.mark.parametrize("name", ["timesfmx", "chronos2"])
    def test_bf16_is_close_to_fp32_on_groups_with_covariates(self, name, horizon):
        rows = [(wave(160, index), role, False) for index, role in enumerate([VariateRole.TARGET, *VariateRole])]
        arguments = build_request([rows]) | {"groups": [0, 0, 0], "cutoffs": [35, 64, 96], "horizon": horizon}
        error = self.measure_auto_error(tiny_model(name), lambda model: model.predict(ForecastRequest(**arguments)))
        assert 1e-5 < error < 0.05

    @pytest.mark.parametrize("layer_name", ["q_proj", "k_proj", "v_proj"])
    def test_bf16_runs_with_an_unmerged_adapter_on_one_projection(self, layer_name):
        settings = LoraConfig(target_modules=[layer_name], init_lora_weights=False)
        assert 1e-5 < self.measure_auto_error(get_peft_model(tiny_model("timesfm"), settings).eval()) < 0.05

    @pytest.mark.parametrize("name", ["timesfm", "timesfmx", "chronos2"])
    def test_the_split_kernel_meets_the_fp32_tolerance(self, name, monkeypatch):
        model, series = tiny_model(name), [wave(20), 1e6 * wave(96)]
        expected = model.forecast(series, 40).quantiles
        monkeypatch.setattr(linear, "select_kernel", lambda *arguments: matmul.SplitFp16Kernel())
        errors = np.abs(model.forecast(series, 40).quantiles - expected).max(axis=(1, 2)) / [1, 1e6]
        assert 0 < errors.max() < 1e-4

    def test_autoformer_stays_in_fp32_also_in_a_copied_ensemble(self, tmp_path):
        tiny_model("autoformer").save_pretrained(tmp_path)
        model = hf_tsfm.load(tmp_path)
        assert model.precision == "fp32"
        ensemble = hf_tsfm.Ensemble([model, tiny_model("dlinear")]).set_precision("auto")
        for each in (ensemble, resolve_model(ensemble, device="cpu"), copy.deepcopy(ensemble)):
            assert [member.precision for member in each.members] == ["fp32", "bf16"]


def test_transfers_grow_only_with_the_number_of_batches():
    model = tiny_model("timesfm", missing="interpolate", quantile_horizon=32).to("meta")
    counts = count_transfers(model, [96] * 6, 40, batch_size=2)
    assert (counts["upload"], counts["download"]) == (3 * 4, 3)


def test_ragged_series_need_one_attention_call_for_each_power_of_two():
    model = tiny_model("timesfm", num_hidden_layers=1, context_length=128).to("meta")
    assert count_transfers(model, range(8, 129, 8), 5)["attention"] == len([1, 2, 4, 8, 16])


@pytest.mark.parametrize("missing", ["mask", "interpolate"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_bucket_padding_and_host_centering_do_not_change_forecasts(monkeypatch, missing, dtype):
    model, values = tiny_model("timesfm", missing=missing), 1e9 + wave(200)
    values[[30, 31, 77]] = np.nan
    arguments = values, [0, 200], [0] * 9, [3, 17, 32, 35, 40, 44, 61, 78, 200], 40
    expected = model.forecast_at(*arguments).quantiles
    pad_to_buckets = timesfm_inference._pad_to_buckets
    monkeypatch.setattr(
        timesfm_inference, "_pad_to_buckets", lambda lengths, _: pad_to_buckets(lengths, torch.device("meta"))
    )
    monkeypatch.setattr(timesfm_inference, "get_widest_float_dtype", lambda device: dtype)
    assert_close(model.forecast_at(*arguments).quantiles, expected)


@pytest.mark.parametrize("name", ["timesfm", "patchtst"])
def test_an_out_of_memory_error_halves_the_batch(name):
    model, series = tiny_model(name), [wave(96, seed) for seed in range(11)]
    input_sizes = []

    def limit_memory(module, inputs):
        input_sizes.append(inputs[0].numel())
        if input_sizes[-1] > max_size:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(limit_memory)
    max_size = np.inf
    expected = model.forecast(series, 5).quantiles
    series_size = input_sizes.pop() // 11
    max_size = 3 * series_size
    assert_close(model.forecast(series, 5).quantiles, expected)
    assert input_sizes == [count * series_size for count in (11, 6, 3, 3, 3, 2)]
    max_size = 0
    with pytest.raises(torch.OutOfMemoryError):
        model.forecast(series, 5)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.network.layers[0].up_proj.weight.data[3].add_(1),
        lambda model: setattr(model.network.layers[0].attention.key_gain, "data", torch.ones(16)),
        lambda model: setattr(model.config, "flip_invariance", False),
        lambda model: model.network.register_forward_hook(lambda *arguments: None),
        lambda model: get_peft_model(model, LoraConfig(target_modules=ADAPTED)).eval(),
    ],
)
def test_the_state_that_guards_a_cuda_graph_changes_with_the_model(change):
    model = tiny_model("timesfm").set_precision("bf16")
    model.forecast([wave(50)], 5)
    state = get_model_state(model)
    model.forecast([wave(70)], 5)
    assert get_model_state(model) == state is not None
    change(model)
    assert get_model_state(model) != state
