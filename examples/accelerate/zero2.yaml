# Optimizer state and gradients are sharded; each GPU has all the weights.
distributed_type: DEEPSPEED
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
num_machines: 1
num_processes: 8
deepspeed_config:
  zero_stage: 2
  gradient_accumulation_steps: auto  # Both follow the training arguments.
  gradient_clipping: auto
  deepspeed_multinode_launcher: standard
