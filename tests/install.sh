#!/usr/bin/env bash
# Install the last commit as a wheel, an sdist and a git URL, without extras, and run the main job from each.
# The argument is a Python that has the development packages.
set -euo pipefail
python=$1 root=$(cd "$(dirname "$0")/.." && pwd) work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone --quiet "$root" "$work/source"
(cd "$work/source" && "$python" -c "from tests import tiny; tiny.saved(tiny.language_model(), '../model')")
"$python" -m build --outdir "$work/dist" "$work/source" > "$work/build.log"
rm -rf "$work/source"
cd "$work"
cp "$root/examples/data/replies_eval.jsonl" pairs.jsonl

fails_saying() { # The text, and then a command.
    ! "${@:2}" 2> errors.log && grep "$1" errors.log || { cat errors.log; return 1; }
}

for source in dist/*.whl dist/*.tar.gz "git+file://$root"; do
    echo "== $source"
    rm -rf environment out
    "$python" -m venv environment
    environment/bin/pip install --quiet --no-compile --constraint "$root/constraints.txt" "$source"
    train=(environment/bin/hf-rlhf reward --model model --train_data pairs.jsonl --max_steps 2 --use_cpu)

    "${train[@]}" --output_dir out 2>&1 | tee train.log | grep "hf-rlhf-trainers\[plots\]"
    test "$(environment/bin/hf-rlhf score --model out --data pairs.jsonl | grep -c chosen)" = 60
    environment/bin/python -c "from hf_rlhf_trainers import *"
    fails_saying "pip install bitsandbytes" "${train[@]}" --output_dir none --lora_rank 2 --load_in_4bit
    fails_saying "pip install deepspeed" "${train[@]}" --output_dir none --deepspeed '{"zero_optimization": {"stage": 2}}'
    fails_saying "pip install tensorboard" "${train[@]}" --output_dir none --report_to tensorboard
done
echo "All three install and run."
