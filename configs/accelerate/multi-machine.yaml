# Start the same command on every machine, with its own --machine_rank and the first one's --main_process_ip.
# num_processes counts the GPUs of all machines. The output directory must be on a file system that they share.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: bf16
use_cpu: false
