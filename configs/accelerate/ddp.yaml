# One process and one replica of the model for each GPU. Pass --num_processes for another number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 1
num_processes: 8
mixed_precision: bf16
use_cpu: false
