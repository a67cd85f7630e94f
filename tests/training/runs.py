"""A tiny pretraining recipe, and readers of a run directory's files."""

import json
import socket

import torch
import yaml
from safetensors.torch import load_file

TINY_MODEL = {
    "context_length": 32,
    "prediction_length": 8,
    "patch_length": 8,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "dropout": 0.1,
}
TINY = {
    "model": {"architecture": "timesfm", **TINY_MODEL},
    "max_steps": 10,
    "batch_size": 8,
    "learning_rate": 0.01,
    "warmup_steps": 2,
    "validation_windows": 32,
    "eval_steps": 10,
    "save_steps": 5,
    "logging_steps": 1,
}


def get_loopback_flags():
    """For `accelerate launch`: a free port on this machine."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return ["--main_process_ip", "127.0.0.1", "--main_process_port", str(listener.getsockname()[1])]


def write_recipe_arguments(recipe, directory):
    """Write the recipe beside the run's directory, and return the command's arguments that name both."""
    (recipe_file := directory.with_suffix(".yaml")).write_text(yaml.safe_dump(recipe))
    return [str(recipe_file), "--output_dir", str(directory)]


def read_log_values(directory, key):
    history = json.loads((directory / "trainer_state.json").read_text())["log_history"]
    return {entry["step"]: entry[key] for entry in history if key in entry}


def read_weights(directory):
    return load_file(directory / "model.safetensors")


def read_provenance(directory):
    return json.loads((directory / "config.json").read_text())["provenance"]


def assert_same_run(actual, expected, tolerance=1e-6):
    torch.testing.assert_close(read_weights(actual), read_weights(expected), atol=tolerance, rtol=0)
    assert read_provenance(actual) == read_provenance(expected)
    assert read_log_values(actual, "learning_rate") == read_log_values(expected, "learning_rate")
