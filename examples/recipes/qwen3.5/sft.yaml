# Fine-tune Qwen3.5 on conversations, using LoRA.
# Tested on a tiny model of this architecture, and not tuned. See docs/recipes.md.
model: Qwen/Qwen3.5-4B
output_dir: out/qwen3.5-sft
lora_rank: 16
lora_alpha: 32

max_length: 2048

per_device_train_batch_size: 4
gradient_accumulation_steps: 8
learning_rate: 2e-4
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
