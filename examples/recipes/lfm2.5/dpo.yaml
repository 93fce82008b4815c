# Align LFM2.5 on preference pairs with DPO, updating all weights.
# Tested on a tiny model of this architecture, and not tuned. See docs/recipes.md.
model: LiquidAI/LFM2.5-1.2B-Instruct
output_dir: out/lfm2.5-dpo

beta: 0.1
precompute_ref_log_probs: true  # No copy of the model stays in memory as the reference.
max_length: 2048

per_device_train_batch_size: 8
gradient_accumulation_steps: 4
learning_rate: 1e-6
lr_scheduler_type: cosine
warmup_steps: 0.05
num_train_epochs: 1
bf16: true
gradient_checkpointing: true

eval_split: 0.05
per_device_eval_batch_size: 8
eval_strategy: steps
eval_steps: 100
logging_steps: 10
save_steps: 100
save_total_limit: 2
