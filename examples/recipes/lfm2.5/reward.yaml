# Train a reward model from LFM2.5 on preference pairs, updating all weights.
# Tested on a tiny model of this architecture, and not tuned. See docs/recipes.md.
model: LiquidAI/LFM2.5-1.2B-Instruct
output_dir: out/lfm2.5-reward

center_rewards_coefficient: 0.01
normalize_reward: true
max_length: 2048

per_device_train_batch_size: 8
gradient_accumulation_steps: 4
learning_rate: 1e-5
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
