# A whole copy of the model on each GPU. Pass --num_processes for another number of GPUs.
distributed_type: MULTI_GPU
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
num_machines: 1
num_processes: 8
