#!/usr/bin/env bash
# Sample several answers, keep the best by a reward model, and fine-tune on those. From the repository's root:
#
#     examples/best_of_n.sh [MODEL [FOLDER [flags for the three training commands]]]
set -euo pipefail
model=${1:-EleutherAI/pythia-70m} out=${2:-out/best-of-n} flags=("${@:3}")
train=examples/data/replies_train.jsonl held_out=examples/data/replies_eval.jsonl
training=(--learning_rate 2e-5 --num_train_epochs 1 --save_strategy no "${flags[@]}")
sampling=(--columns completion=chosen --do_sample --temperature 0.8 --max_new_tokens 32)

# To start with: a model that has seen as many dismissive replies as helpful ones, and a reward model.
hf-rlhf sft --model "$model" --output_dir "$out/before" "${training[@]}" --train_data \
    "{\"path\": \"$train\", \"columns\": \"completion=chosen\"}" \
    "{\"path\": \"$train\", \"columns\": \"completion=rejected\"}"
hf-rlhf reward examples/pipeline/reward.yaml --model "$out/before" --output_dir "$out/reward" "${flags[@]}"

# The loop.
hf-rlhf predict --model "$out/before" --data "$train" --num_return_sequences 8 "${sampling[@]}" --output_dir "$out/samples"
hf-rlhf score --model "$out/reward" --data "$out/samples" --keep best --output "$out/best.jsonl"
hf-rlhf sft --model "$out/before" --train_data "$out/best.jsonl" --output_dir "$out/after" "${training[@]}"

# The reward model judges both models' answers to prompts that no stage trained on.
for stage in before after; do
    hf-rlhf predict --model "$out/$stage" --data "$held_out" --num_return_sequences 4 "${sampling[@]}" \
        --output_dir "$out/$stage-answers"
done
for stage in before after; do
    echo "Held-out answers $stage:" >&2
    hf-rlhf score --model "$out/reward" --data "$out/$stage-answers" --output "$out/$stage-scores.jsonl"
done
