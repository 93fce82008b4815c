#!/usr/bin/env bash
# Fine-tune a model, train a reward model, run PPO against it, and export the result. From the repository's root:
#
#     examples/pipeline/run.sh [MODEL [FOLDER [flags for the three training commands]]]
set -euo pipefail
model=${1:-EleutherAI/pythia-70m} out=${2:-out/pipeline} flags=("${@:3}")

hf-rlhf sft examples/pipeline/sft.yaml --model "$model" --output_dir "$out/sft" "${flags[@]}"
hf-rlhf reward examples/pipeline/reward.yaml --model "$out/sft" --output_dir "$out/reward" "${flags[@]}"
hf-rlhf ppo examples/pipeline/ppo.yaml --model "$out/sft" --reward_funcs "$out/reward" --output_dir "$out/ppo" "${flags[@]}"
hf-rlhf export --model "$out/ppo" --output_dir "$out/final"

# The reward model judges both models' answers to prompts that no stage trained on.
for stage in sft final; do
    hf-rlhf predict --model "$out/$stage" --data examples/data/replies_eval.jsonl --columns completion=chosen \
        --do_sample --max_new_tokens 32 --per_device_eval_batch_size 30 --output_dir "$out/$stage-answers"
done
for stage in sft final; do
    echo "Held-out answers of $out/$stage:" >&2
    hf-rlhf score --model "$out/reward" --data "$out/$stage-answers/generated_predictions.jsonl" \
        > "$out/$stage-answers/scores.jsonl"
done
