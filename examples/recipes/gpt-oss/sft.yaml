# Fine-tune gpt-oss on conversations, using LoRA.
# Tested on a tiny model of this architecture, and not tuned. See docs/recipes.md.
model: openai/gpt-oss-20b
output_dir: out/gpt-oss-sft
lora_rank: 8
lora_alpha: 16
# The experts are fused weights, not linear layers, so LoRA adapts them only if they are named.
target_parameters: [experts.gate_up_proj, experts.down_proj]

max_length: 2048

per_device_train_batch_size: 2
gradient_accumulation_steps: 16
learning_rate: 2e-4
lr_scheduler_type: cosine
warmup_steps: 0.05
num_train_epochs: 1
bf16: true
gradient_checkpointing: true

eval_split: 0.05
per_device_eval_batch_size: 2
eval_strategy: steps
eval_steps: 100
logging_steps: 10
save_steps: 100
save_total_limit: 2
