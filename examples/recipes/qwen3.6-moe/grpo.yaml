# Train Qwen3.6's mixture of experts with GRPO on maths problems that have an `answer` column, using LoRA.
# Tested on a tiny model of this architecture, and not tuned. See docs/recipes.md.
model: Qwen/Qwen3.6-35B-A3B
output_dir: out/qwen3.6-moe-grpo
lora_rank: 8
lora_alpha: 16
# The experts are fused weights, not linear layers, so LoRA adapts them only if they are named.
target_parameters: [experts.gate_up_proj, experts.down_proj]

reward_funcs: [hf_rlhf_trainers:accuracy_reward]  # It needs the math extra.
num_generations: 8
max_completion_length: 1024
chat_template_kwargs: {enable_thinking: false}  # With thinking, answers need a larger max_completion_length.
max_length: 2048

per_device_train_batch_size: 2
gradient_accumulation_steps: 32
learning_rate: 1e-5
lr_scheduler_type: constant
max_steps: 500
bf16: true
gradient_checkpointing: true

logging_steps: 1
save_steps: 50
save_total_limit: 2
