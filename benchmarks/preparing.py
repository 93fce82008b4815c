"""Time of preparing a dataset for fine-tuning, beside TRL in the same process, and what branches cost.

    python benchmarks/preparing.py --completions summaries.jsonl --dialogues dialogue.jsonl.gz

Both sides build an `SFTTrainer` for a tiny model on the same `datasets.Dataset`, with the cache switched off. The
dialogues are hh-rlhf's, whose `chosen` texts become messages.
"""

import argparse
import logging
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import datasets
import transformers
import trl
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from hf_rlhf_trainers import SFTArguments, SFTTrainer

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
SETTINGS = {"use_cpu": True, "bf16": False, "report_to": "none", "max_length": 1 << 20}


def as_messages(dialogue: str) -> dict[str, Any]:
    """One of hh-rlhf's texts as a row."""
    turns = re.findall(r"\n\n(Human|Assistant): (.*?)(?=\n\n(?:Human|Assistant): |\Z)", dialogue, re.DOTALL)
    return {"messages": [{"role": "user" if who == "Human" else "assistant", "content": text} for who, text in turns]}


def builders(tokenizer: Any, rows: list[dict[str, Any]], folder: str) -> dict[str, Callable[[], Any]]:
    """For each side, what builds a trainer that learns the answers of `rows`."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=1 << 20, **sizes))
    shared = {"model": model, "train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
    config = trl.SFTConfig(folder, assistant_only_loss="messages" in rows[0], **SETTINGS)
    return {
        "ours": partial(SFTTrainer, args=SFTArguments(folder, **SETTINGS), **shared),
        "TRL": partial(trl.SFTTrainer, args=config, **shared),
    }


def median_seconds(sides: dict[str, Callable[[], Any]], repeats: int) -> list[float]:
    """Each side's median time, over runs that alternate."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for name in [*sides] * repeats:
        start = time.perf_counter()
        sides[name]()
        times[name].append(time.perf_counter() - start)
    return [statistics.median(each) for each in times.values()]


def tokenizer_with(model: str, template: str) -> Any:
    """The model's tokenizer with one of the published templates that TRL ships."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text(encoding="utf-8")
    return tokenizer


def main() -> None:
    """Print a table of times beside TRL, one of time against turns, and our log's line on branches."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--completions", required=True, help="a file of prompt and completion")
    parser.add_argument("--dialogues", required=True, help="a file of hh-rlhf's pairs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    datasets.disable_caching()
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()

    def read(file: str, convert: Callable[[Any], dict[str, Any]]) -> list[dict[str, Any]]:
        # Each row is numbered, or repeats of a row would be tokenised once.
        rows = islice(cycle(datasets.Dataset.from_json(file)), options.rows)
        return [convert({key: f"{text} {number}" for key, text in row.items()}) for number, row in enumerate(rows)]

    completions = read(options.completions, lambda row: {key: row[key] for key in ("prompt", "completion")})
    dialogues = read(options.dialogues, lambda row: as_messages(row["chosen"]))
    works = {"Completions": ("qwen2_5", completions), "Conversations": ("qwen2_5", dialogues)}
    works["Conversations, in branches"] = ("qwen3", dialogues)
    with tempfile.TemporaryDirectory() as folder:
        print("| Work | Template | Ours | TRL | Speed-up |\n| --- | --- | --- | --- | --- |")
        for name, (template, rows) in works.items():
            sides = builders(tokenizer_with(options.model, template), rows, folder)
            ours, peer = median_seconds(sides, options.repeats)
            print(f"| {name} | {template} | {ours:.1f} s | {peer:.1f} s | {peer / ours:.2f}x |", flush=True)

        logging.disable(logging.WARNING)
        print("\n| Messages | 20 conversations |\n| --- | --- |")
        turns = [turn for row in dialogues if len(row["messages"]) % 2 == 0 for turn in row["messages"]]
        for count in (20, 200, 2000):
            rows = [{"messages": list(islice(cycle(turns), at * count, (at + 1) * count))} for at in range(20)]
            build = builders(tokenizer_with(options.model, "qwen2_5"), rows, folder)["ours"]
            print(f"| {count:,} | {median_seconds({'ours': build}, options.repeats)[0]:.2f} s |", flush=True)


if __name__ == "__main__":
    main()
