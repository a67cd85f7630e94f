"""What each rank of a launch runs to train every architecture briefly."""

import numpy as np
import torch

from hf_tsfm.models import ARCHITECTURES
from hf_tsfm.training import history
from hf_tsfm.training.distributed import map_across_processes
from hf_tsfm.training.run_directory import RunDirectory
from hf_tsfm.training.settings import TrainingSettings
from hf_tsfm.training.trainer import TsfmTrainer
from tests.tiny import tiny_model, wave

VALIDATION_INDICES = [100, 101, 102]


def select_smallest_sizes(architecture):
    """Each sharded layer adds collective operations to every pass."""
    return {"num_hidden_layers": 1} if hasattr(ARCHITECTURES[architecture].config_class, "num_hidden_layers") else {}


def load_batch(index, rank=0):
    values = torch.tensor(np.stack([wave(112, [index, rank, row]) for row in range(2)]))[..., None]
    return {"past_values": values[:, :96], "future_values": values[:, 96:]}


@torch.no_grad()
def validate(model):
    losses = map_across_processes(lambda index: model.eval()(**load_batch(index)).loss.item(), VALIDATION_INDICES)
    return {"loss": float(np.mean(losses))}


def train_architectures(output_directory):
    # Drawing takes longer than a tiny run.
    history.draw_curves = lambda _, path: path.touch()
    settings = TrainingSettings(max_steps=1, time_limit=3600, batch_size=4, warmup_steps=0, optimizer="muon")
    for architecture in ARCHITECTURES:
        directory = RunDirectory(output_directory / architecture)
        arguments = settings.build_arguments(directory.path)
        with directory.lock({}, overwrite=False):
            model = tiny_model(architecture, **select_smallest_sizes(architecture))
            TsfmTrainer(model, arguments, settings, directory, load_batch, validate).train_and_save_best()
