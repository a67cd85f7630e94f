# Weights, gradients and optimizer state are sharded over the GPUs, layer by layer.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
mixed_precision: bf16
use_cpu: false
fsdp_config:
  fsdp_version: 2
  # The layers are those that the model names in `_no_split_modules`.
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  # Each checkpoint must hold a whole model, since the best one becomes the result.
  fsdp_state_dict_type: FULL_STATE_DICT
  fsdp_cpu_ram_efficient_loading: false
  fsdp_offload_params: false
  fsdp_activation_checkpointing: false
