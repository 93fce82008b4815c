"""Running `hf-rlhf` in this process, on tiny models and small files."""

import json
from pathlib import Path

from safetensors.torch import load_file

from hf_rlhf_trainers.cli import main

from . import online, tiny

ROWS = {"sft": tiny.completions(12), "reward": tiny.pairs(12), "dpo": tiny.pairs(12), "ilql": online.EPISODES}
ROWS |= {"kto": tiny.pairs(12), "ppo": online.PROMPTS, "grpo": online.PROMPTS}
_SAMPLING = ["--reward_funcs", "tests.online:letters", "--max_completion_length", "6"]


def jsonl(rows, name="rows.jsonl"):
    lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
    Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return name


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def training_flags(command, model=None, output_dir="out", rows=None):
    model = model or ("base" if Path("base").is_dir() else online.base())
    data = jsonl(rows or ROWS[command], f"{command}.jsonl")
    flags = [
        command,
        "--model",
        model,
        "--train_data",
        data,
        "--output_dir",
        output_dir,
        "--use_cpu",
        "--max_steps",
        "2",
    ]
    return [*flags, "--learning_rate", "1e-2", *(_SAMPLING if command in ("ppo", "grpo") else [])]


def train(command, *flags, **inputs):
    return main([*training_flags(command, **inputs), *map(str, flags)])


def saved_weights(folder):
    return {name: each for file in Path(folder).glob("*.safetensors") for name, each in load_file(file).items()}


def snapshot(folder):
    """Each file's content and time of change."""
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {str(file): (file.read_bytes(), file.stat().st_mtime_ns) for file in files}
