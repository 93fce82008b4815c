# Align Gemma 4 on preference pairs with DPO, using LoRA.
# Tested on a tiny model of this architecture, and not tuned. See docs/recipes.md.
model: google/gemma-4-E2B-it
output_dir: out/gemma4-dpo
lora_rank: 16
lora_alpha: 32

beta: 0.1
max_length: 2048

per_device_train_batch_size: 4
gradient_accumulation_steps: 8
learning_rate: 1e-5
lr_scheduler_type: cosine
warmup_steps: 0.05
num_train_epochs: 1
bf16: true
gradient_checkpointing: true

eval_split: 0.05
per_device_eval_batch_size: 4
eval_strategy: steps
eval_steps: 100
logging_steps: 10
save_steps: 100
save_total_limit: 2
