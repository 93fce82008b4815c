# Weights, gradients and optimizer state are sharded, by torch itself.
distributed_type: FSDP
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
num_machines: 1
num_processes: 8
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: true  # Only one process on each machine reads the weights.
  fsdp_state_dict_type: FULL_STATE_DICT  # With SHARDED_STATE_DICT, checkpoints stay sharded and only save_model gathers.
