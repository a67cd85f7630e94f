"""Run a function on CPU ranks in the environment of `accelerate launch`, forked from a server that imports once."""

import gc
import multiprocessing
import os
import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from accelerate import Accelerator, DistributedType, PartialState
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils import prepare_multi_gpu_env

from tests.training.runs import get_loopback_flags

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs" / "accelerate"
CPU_ENVIRONMENT = {
    "ACCELERATE_USE_CPU": "true",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
}
PRELOADED_MODULES = ["hf_tsfm.training.pretrain.api", "hf_tsfm_cli.app", "matplotlib.figure", __name__]


def run_ranks(rank_count, function, *arguments, config="ddp.yaml", mixed_precision="no", kill_at=None):
    """Return the ranks' standard error. A rank is killed before it saves a file whose path ends in `kill_at`."""
    environment = CPU_ENVIRONMENT.copy()
    if rank_count > 1:
        flags = ["--config_file", str(CONFIG_DIRECTORY / config), f"--mixed_precision={mixed_precision}"]
        options = launch_command_parser().parse_args([*flags, *get_loopback_flags(), "script"])
        environment = prepare_multi_gpu_env(_validate_launch_command(options)[0]) | environment
        environment |= {"MASTER_ADDR": options.main_process_ip, "MASTER_PORT": str(options.main_process_port)}
        environment |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(rank_count))
    multiprocessing.set_forkserver_preload(PRELOADED_MODULES)
    with TemporaryDirectory() as directory:
        (log_path := Path(directory, "stderr.txt")).touch()
        rank_arguments = (environment, log_path, kill_at, function, arguments)
        try:
            torch.multiprocessing.start_processes(_run_rank, rank_arguments, rank_count, start_method="forkserver")
        except torch.multiprocessing.ProcessExitedException, torch.multiprocessing.ProcessRaisedException:
            if "Killed as planned" not in log_path.read_text():
                print(log_path.read_text())
                raise
        else:
            assert kill_at is None, f"No rank saved {kill_at}."
        return log_path.read_text()


def _run_rank(rank, environment, log_path, kill_at, function, arguments):
    os.environ.update(environment)
    if "WORLD_SIZE" in environment:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND), 2)
    torch.set_num_threads(1)
    gc.freeze()
    if kill_at:
        _enable_kill_before_save(kill_at)
    if environment.get("ACCELERATE_USE_FSDP") == "true":
        _enable_fsdp_on_cpu()
    function(*arguments)


def _enable_kill_before_save(suffix):
    save = torch.save

    def save_or_kill(content, path):
        if str(path).endswith(suffix):
            print("Killed as planned", file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        save(content, path)

    torch.save = save_or_kill


def _enable_fsdp_on_cpu():
    """torch also shards over gloo, but accelerate enables FSDP only on accelerators."""
    initialize, barrier = Accelerator.__init__, torch.distributed.barrier

    def initialize_as_multi_gpu(*args, **kwargs):
        PartialState().distributed_type = DistributedType.MULTI_GPU
        initialize(*args, **kwargs)

    Accelerator.__init__ = initialize_as_multi_gpu
    torch.distributed.barrier = lambda *_, **__: barrier()
