# Raise the reward on the training prompts, and watch it on the held-out ones.
train_data: examples/data/replies_train.jsonl
eval_data: examples/data/replies_eval.jsonl
lora_rank: 8
max_completion_length: 32
missing_eos_penalty: 1.0
num_ppo_epochs: 2
per_device_train_batch_size: 32
per_device_eval_batch_size: 30
learning_rate: 5e-4
max_steps: 40
eval_on_start: true
eval_strategy: steps
eval_steps: 10
logging_steps: 1
save_strategy: no
