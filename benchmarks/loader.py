"""Pretraining data: a loader's throughput and memory, and the fraction of a step spent on generation."""

import json
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

import hf_tsfm
from hf_tsfm.data.corpus.batches import MixtureBatches
from hf_tsfm.data.corpus.mixture import plan_mixture
from hf_tsfm.data.corpus.settings import BatchShape, DataSettings
from hf_tsfm.data.windows import Window
from hf_tsfm.training.history import STATE_FILE

BATCH_SIZE, BATCH_COUNT = 256, 256
RECIPES = Path(__file__).parents[1] / "configs" / "pretrain"

# One shard each of LOTSA's hardest shapes: (rows, variates, steps).
SHAPES = {
    "largest_2017": (1058, 1, 105_120),
    "buildings_900k": (14_113, 1, 8761),
    "era5_1989": (85, 45, 8736),
    "solar_power": (1, 1, 7_397_222),
    "kaggle_web_traffic_weekly": (145_063, 1, 114),
    "m4_yearly": (22_739, 1, 37),
}


def run() -> None:
    print(f"{'corpus':<32}{'first batch, s':>16}{'windows/s':>12}{'peak memory, MB':>18}")
    with TemporaryDirectory() as directory:
        _run_in_new_process(_write_corpus, Path(directory))
        cases = {"1.2 GB in LOTSA's shapes": directory}
        if data := os.environ.get("HF_TSFM_DATA"):
            cases["HF_TSFM_DATA/corpus"] = f"{data}/corpus"
        for name, root in cases.items():
            first, rate, memory = _run_in_new_process(_measure_loader, root)
            print(f"{name:<32}{first:>16.1f}{rate:>12,.0f}{memory:>18,.0f}")
    for name, fields in {"smoke.yaml": {"max_steps": 150}, "mini.yaml": {"max_steps": 24, "batch_size": 16}}.items():
        print(f"{name}: generation takes {_measure_generation(RECIPES / name, fields):.1%} of a step")


def _run_in_new_process(function, argument):
    """Each case gets its own peak memory."""
    with ProcessPoolExecutor(1, get_context("fork")) as process:
        return process.submit(function, argument).result()


def _measure_loader(root: str) -> tuple[float, float, float]:
    start = time.perf_counter()
    mixture = plan_mixture(DataSettings(data_root=root, held_out="tails", synthetic_share=0))
    batches = MixtureBatches(mixture, Window(512, 128), BATCH_SIZE, [BatchShape(context_length=512)])
    batches(0)
    ready = time.perf_counter()
    for index in range(1, BATCH_COUNT + 1):
        batches(index)
    rate = BATCH_COUNT * BATCH_SIZE / (time.perf_counter() - ready)
    return ready - start, rate, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _measure_generation(recipe: Path, fields: dict[str, int]) -> float:
    """Without a corpus, a CPU trainer waits only for the generators."""
    settings = {"logging_steps": fields["max_steps"], "eval_steps": 1000, "validation_windows": 16, "workers": 0}
    with TemporaryDirectory() as directory:
        hf_tsfm.pretrain(recipe, output_dir=directory, compile=False, bf16=False, **fields | settings)
        history = json.loads(Path(directory, STATE_FILE).read_text())["log_history"]
    return next(entry["waiting_share"] for entry in history if "waiting_share" in entry)


def _write_corpus(root: Path) -> None:
    rng = np.random.default_rng(0)
    for name, (rows, variates, steps) in SHAPES.items():
        values = rng.random(rows * variates * steps, dtype=np.float32)
        target = pa.ListArray.from_arrays(np.arange(0, len(values) + 1, steps, dtype=np.int32), values)
        table = pa.table({"target": pa.FixedSizeListArray.from_arrays(target, variates) if variates > 1 else target})
        (root / name).mkdir()
        with pa.ipc.new_stream(str(root / name / "data-00000-of-00001.arrow"), table.schema) as writer:
            writer.write_table(table, max_chunksize=1000)
