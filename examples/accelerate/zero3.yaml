# Weights are sharded too, already as they load.
distributed_type: DEEPSPEED
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
num_machines: 1
num_processes: 8
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  zero3_save_16bit_model: true  # With false, checkpoints stay sharded and only save_model gathers.
  gradient_accumulation_steps: auto  # Both follow the training arguments.
  gradient_clipping: auto
  deepspeed_multinode_launcher: standard
