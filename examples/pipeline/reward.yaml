# Learn to prefer a helpful reply to a dismissive one. Scores then have a mean of 0 and a deviation of 1.
train_data: examples/data/replies_train.jsonl
eval_data: examples/data/replies_eval.jsonl
normalize_reward: true
center_rewards_coefficient: 0.01
learning_rate: 5e-5
warmup_steps: 4
num_train_epochs: 2
eval_strategy: steps
eval_steps: 10
logging_steps: 2
save_strategy: no
