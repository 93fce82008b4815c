# Teach the model to answer a customer, in one line.
train_data: examples/data/replies_train.jsonl
eval_data: examples/data/replies_eval.jsonl
columns: completion=chosen
learning_rate: 2e-5
num_train_epochs: 1
logging_steps: 2
save_strategy: no
