"""A run of two steps for each further kind of checkpoint in `released/`.

To keep a new kind, add its run to `KINDS` and call `python -m tests.released_kinds NAME` in the repository's root.
"""

import json
import shutil
import sys
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import datasets
import peft
import torch
from transformers import AutoModelForCausalLM, TrainerCallback

import hf_rlhf_trainers as ours
from hf_rlhf_trainers.cli import main

from . import agents, commands, released_runs, tiny, walks
from .released_runs import RELEASED

PROMPTS = [{"prompt": "bcdefghi"[start:]} for start in range(8)]
ANSWERS = [{**row, "completion": "jkl"[number % 3 :]} for number, row in enumerate(PROMPTS)]
PAIRS = [{**row, "chosen": "jk", "rejected": "l"} for row in PROMPTS]
THUMBS = [{**row, "label": number % 2 == 0} for number, row in enumerate(ANSWERS)]
RATED = [{**row, "response": "jk", "style": number % 5, "facts": number % 3} for number, row in enumerate(PROMPTS)]
TEACHER = "released/sft"

RATINGS = {"attributes": ["style", "facts"], "attribute_weights": {"style": 1, "facts": -0.5}}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1}
# The second step trains on the stored rollout.
GROUPS = {"num_generations": 2, "num_iterations": 2, "beta": 0.1, "max_completion_length": 3}
# These sample for each step, and so take the likeliest token.
GREEDY = {"top_k": 1, "max_completion_length": 3}


def lora():
    return peft.LoraConfig(r=1, target_modules=["q_proj", "up_proj"])


def dora():
    return peft.LoraConfig(r=1, target_modules=["q_proj"], use_dora=True, modules_to_save=["model.norm"])


def p_tuning():
    return peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4)


def letters(completions, **_):
    return [sum(map(ord, each)) / 100 for each in completions]


def rewarded():
    return {"reward_funcs": letters}


def with_tools():
    """The template drops earlier thoughts, so an episode of two turns has two branches."""
    scripts = [f"<think>a</think>{agents.call('add', a=1, b=2)}", "3"], ["4"]
    tokenizer = tiny.tokenizer(chat_template=agents.template(forgets=True))
    sampling = {"tools": [agents.add], "rollout_engine": agents.Scripted(*scripts), "reward_funcs": agents.lengths}
    return {"processing_class": tokenizer, **sampling}


def with_a_pad_token():
    """Otherwise the trainer picks a new one, and the checkpoint opens with another row of its embeddings frozen."""
    return {"processing_class": tiny.tokenizer()}


def top_layer(folder):
    return ours.AutoModelForCausalLMWithValueHead.from_pretrained(folder, num_layers_unfrozen=1)


def without_a_name(folder):
    """Like a model that was built from a config, whose adapter has to keep its base."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.name_or_path = model.config.name_or_path = ""
    return model


@dataclass
class Kind:
    """`holds` names the files that make it a kind of its own."""

    method: str
    rows: list
    settings: dict = field(default_factory=dict)
    keywords: Callable = dict
    adapter: Callable = lambda: None
    base: str = "base"
    load: Callable = str
    holds: tuple = ()


COPY, ROLLOUT, RECORD = "frozen_copy.safetensors", "rollout.safetensors", "run_record.json"
KINDS = {
    "kto": Kind("KTO", THUMBS, holds=(COPY,)),
    "kto-precomputed": Kind(
        "KTO", THUMBS, {"precompute_ref_log_probs": True}, adapter=lora, holds=("reference_log_probs.safetensors",)
    ),
    "distillation": Kind(
        "Distillation", ANSWERS, {"lmbda": 0.5, **GREEDY}, lambda: {"teacher_model": TEACHER}, holds=(ROLLOUT,)
    ),
    "ratings": Kind("Reward", RATED, RATINGS, with_a_pad_token, base="chat"),
    "ratings-lora": Kind("Reward", RATED, RATINGS, adapter=lora),
    "dpo-synced": Kind("DPO", PAIRS, SYNCED, lambda: {"ref_model": TEACHER}, holds=(COPY, "ref_model.json")),
    "ppo-synced": Kind(
        "PPO",
        PROMPTS,
        {"max_completion_length": 3, "kl_target": 1.0, **SYNCED},
        rewarded,
        load=top_layer,
        holds=("reference.safetensors", ROLLOUT),
    ),
    "only-trainable": Kind(
        "SFT", ANSWERS, {"save_only_trainable": True}, load=top_layer, holds=("trainable.safetensors",)
    ),
    "dora": Kind("SFT", ANSWERS, adapter=dora, holds=(RECORD,)),
    "trl-dpo-recorded": Kind("trl.DPO", PAIRS, adapter=lora, holds=(RECORD,)),  # The digest of a `Dataset`.
    "p-tuning": Kind("SFT", ANSWERS, adapter=p_tuning, holds=("prompt_encoder.safetensors",)),
    "lora-with-base": Kind("SFT", ANSWERS, adapter=lora, load=without_a_name, holds=("base/model.safetensors",)),
    "gemma3-frozen-tower": Kind("SFT", released_runs.ROWS, base="gemma3", holds=("frozen_towers.json",)),
    "qwen3_5-frozen-tower": Kind("SFT", released_runs.ROWS, base="qwen3_5", holds=("frozen_towers.json",)),
    "grpo-turns": Kind(
        "GRPO",
        [{"prompt": agents.QUESTION}] * 2,
        GROUPS | {"max_completion_length": 200, "per_device_train_batch_size": 2},
        with_tools,
        lora,
        base="chat",
        holds=(ROLLOUT,),
    ),
    "trl-sft": Kind("trl.SFT", ANSWERS, adapter=lora),
    "trl-reward": Kind("trl.Reward", PAIRS, adapter=lora),
    "trl-dpo": Kind("trl.DPO", PAIRS, holds=(COPY,)),
    "trl-kto": Kind("trl.KTO", THUMBS, adapter=lora),
    "trl-grpo": Kind(
        "trl.GRPO",
        PROMPTS,
        GROUPS | {"use_adaptive_entropy": True, "entropy_coef": 0.1},
        rewarded,
        lora,
        holds=(ROLLOUT,),
    ),
    "trl-rloo": Kind("trl.RLOO", PROMPTS, GROUPS, rewarded, lora, holds=(ROLLOUT,)),
    "trl-distillation": Kind("trl.Distillation", PROMPTS, GREEDY, lambda: {"teacher_model": TEACHER}, lora),
}


def trainer(name, from_checkpoint=False):
    """The run's trainer, on the model that it began with or on its checkpoint. Call `released_runs.copy()` first."""
    kind = KINDS[name]
    settings = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "learning_rate": 0.1, "adam_epsilon": 1e-2}
    settings |= {"output_dir": f"opened-{name}" if from_checkpoint else name, **kind.settings}
    library, rows, method = ours, kind.rows, kind.method.removeprefix("trl.")
    if method == kind.method:
        args = tiny.arguments(getattr(library, f"{method}Arguments"), **settings)
    else:
        from hf_rlhf_trainers import trl as library

        rows = datasets.Dataset.from_list(rows)
        args = tiny.arguments(getattr(library, f"{method}Config"), bf16=False, **settings)
    keywords = {"processing_class": walks.tokenizer(walks.NODES[:15]), **kind.keywords()}
    if from_checkpoint:
        keywords["model"] = f"released/{name}"
    else:
        keywords |= {"model": kind.load(f"released/{kind.base}"), "peft_config": kind.adapter()}
    return getattr(library, f"{method}Trainer")(args=args, train_dataset=rows, **keywords)


def fingerprint(trainer):
    """A number for each weight but the reference's, which depends on each of its entries and on their order."""
    weights = trainer.full_model.named_parameters()
    kept = (weight.detach().flatten() for name, weight in weights if not _is_reference(name))
    return [round((each @ torch.arange(len(each)).cos()).item(), 6) for each in kept]


def _is_reference(name):
    return name.startswith("companions.") or any(part.startswith("ref") for part in name.split("."))


def outcome(trainer):
    return fingerprint(trainer) + tiny.logged(trainer)


def keep(name):
    """Run a kind, and keep its first checkpoint beside what the run itself had after each step."""
    expected = {}

    class AfterFirstStep(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            expected.setdefault("opened", fingerprint(run))

    with TemporaryDirectory() as folder, chdir(folder):
        released_runs.copy()
        (run := trainer(name)).add_callback(AfterFirstStep())
        run.train()
        expected["resumed"] = outcome(run)
        _copy(f"{name}/checkpoint-1", RELEASED / name)
    (RELEASED / name / "expected.json").write_text(json.dumps(expected) + "\n")


def run_command():
    """Run a line in `out` that stops early, after step 3. Returns that step and the adapter's weights."""
    released_runs.copy()
    walks.tokenizer(walks.NODES[:15]).save_pretrained("released/base")
    flags = ["--model", "released/base", "--train_data", commands.jsonl(ANSWERS), "--eval_data", "rows.jsonl"]
    flags += ["--peft_config", '{"r": 1, "target_modules": ["q_proj"], "use_dora": true}', "--use_cpu"]
    flags += ["--eval_strategy", "steps", "--eval_steps", "1", "--max_steps", "9", "--resume_from_checkpoint", "auto"]
    flags += ["--early_stopping_patience", "2", "--early_stopping_threshold", "100"]
    flags += ["--load_best_model_at_end", "false", "--save_steps", "1"]
    assert main(["sft", *flags, "--learning_rate", "0.1", "--adam_epsilon", "1e-2", "--output_dir", "out"]) == 0
    weights = (each.flatten().tolist() for _, each in sorted(commands.saved_weights("out").items()))
    return [json.loads(Path("out/trainer_state.json").read_text())["global_step"], *chain(*weights)]


def keep_command():
    """Keep the command's folder as a kill during step 3 leaves it, when half of the patience is used up."""
    kept = RELEASED / "command"
    with TemporaryDirectory() as folder, chdir(folder):
        expected = run_command()
        _copy("out/checkpoint-2", kept / "checkpoint-2")
        shutil.copy("out/run_config.yaml", kept)
    (kept / "_in_progress").touch()
    (kept / "expected.json").write_text(json.dumps({"resumed": expected}) + "\n")


def _copy(checkpoint, kept):
    bulky = shutil.ignore_patterns("token*", "chat_template*", "README.md", "training_args.bin", "rng_state*")
    shutil.copytree(checkpoint, kept, ignore=bulky)
    for file in kept.rglob("*.json"):  # A base is named by its absolute path.
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    for each in sys.argv[1:]:
        keep_command() if each == "command" else keep(each)
