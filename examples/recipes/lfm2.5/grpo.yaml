# Train LFM2.5 with GRPO on maths problems that have an `answer` column, updating all weights.
# Tested on a tiny model of this architecture, and not tuned. See docs/recipes.md.
model: LiquidAI/LFM2.5-1.2B-Instruct
output_dir: out/lfm2.5-grpo

reward_funcs: [hf_rlhf_trainers:accuracy_reward]  # It needs the math extra.
num_generations: 8
max_completion_length: 1024
max_length: 2048

per_device_train_batch_size: 8
gradient_accumulation_steps: 8
learning_rate: 1e-6
lr_scheduler_type: constant
max_steps: 500
bf16: true
gradient_checkpointing: true

logging_steps: 1
save_steps: 50
save_total_limit: 2
