"""Small corpora in LOTSA's layout, written without the code under test, and a loader for them."""

import numpy as np
import pyarrow as pa
import torch

from hf_tsfm.data.corpus.batches import MixtureBatches
from hf_tsfm.data.corpus.settings import BatchShape


def write_subset(root, name, *shards, freq="H", value_type=None):
    """Each shard is a list of rows, and a row is shaped (time,) or (variates, time)."""
    directory = root / name
    directory.mkdir(parents=True, exist_ok=True)
    series = pa.list_(value_type or pa.float32())
    first = np.asarray(shards[0][0], object)
    for index, rows in enumerate(shards):
        target = [np.asarray(row).tolist() for row in rows]
        table = pa.table(
            {
                "item_id": [f"{name}_{index}_{row}" for row in range(len(rows))],
                "start": pa.array([0] * len(rows), pa.timestamp("s")),
                "freq": [freq] * len(rows),
                "target": pa.array(target, pa.list_(series, len(first)) if first.ndim == 2 else series),
            }
        )
        path = directory / f"data-{index:05}-of-{len(shards):05}.arrow"
        with pa.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table, max_chunksize=1000)
    return directory


def make_labeled_rows(items, length=20):
    """Rows whose values identify their source: 1000 × item + step."""
    return [1000 * item + np.arange(length) for item in items]


def waves(count, length=400, period=24, seed=0):
    rng = np.random.default_rng(seed)
    angles = 2 * np.pi * (np.arange(length) / period + rng.random((count, 1)))
    return list(10 + np.sin(angles) + 0.1 * rng.standard_normal((count, length)))


def create_loader(mixture, window, batch_size, seed=0, shapes=None, **options):
    """Return a function from a batch index and a rank to the model's inputs, as numpy arrays."""
    shapes = shapes or [BatchShape(context_length=window.context)]
    batches = MixtureBatches(mixture, window, batch_size, shapes, seed, **options)

    def load_batch(index, rank=0):
        batch = batches.complete(batches(index, rank), torch.device("cpu"))
        return {name: value if name == "sources" else value.numpy() for name, value in batch.items()}

    return load_batch
