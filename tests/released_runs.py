"""The runs whose first checkpoints lie in `released/`, for the tests that need more than one process too."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import hf_rlhf_trainers as ours

from . import tiny
from .distributed import backends

RELEASED = Path(__file__).parent / "released"
ROWS = [{"input_ids": [3, 4, token, 5, token]} for token in range(6, 14)]
PAIRS = [{"chosen_ids": [3, 4, token], "rejected_ids": [3, 5]} for token in range(6, 14)]
LORA = {"r": 1, "target_modules": ["q_proj", "up_proj"]}

# The base, the method and the adapter. Qwen3.5 was saved without its tower, and Gemma 3's was in the optimizer.
RUNS = {
    "sft": ("base", "SFT", None),
    "qwen3_5-full": ("qwen3_5", "SFT", None),
    "qwen3_5-lora": ("qwen3_5", "SFT", LORA),
    "qwen3_5-dpo": ("qwen3_5", "DPO", None),
    "qwen3_5-hydra": ("qwen3_5", "SFT", "hydra"),
    "gemma3-full": ("gemma3", "SFT", None),
    "gemma3-lora": ("gemma3", "SFT", LORA),
    "zero2": ("base", "DPO", None),
    "zero2-qwen3_5": ("qwen3_5", "SFT", None),
    "fsdp2": ("base", "DPO", None),
    "fsdp2-qwen3_5": ("qwen3_5", "SFT", LORA),
}


def copy():
    shutil.copytree(RELEASED, "released")


def trainer(name, backend=None, from_checkpoint=False):
    base, method, adapter = RUNS[name]
    settings = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "learning_rate": 0.1, "adam_epsilon": 1e-2}
    settings |= {"per_device_train_batch_size": 2, "output_dir": f"resumed-{name}"}
    args = backends.arguments(backend, getattr(ours, f"{method}Arguments"), **settings)
    model = f"released/{name if from_checkpoint else base}"
    if adapter == "hydra":
        model = ours.AutoModelForCausalLMWithValueHead.from_pretrained(model, num_layers_unfrozen=1)
    adapter = None if from_checkpoint or adapter == "hydra" else adapter
    return getattr(ours, f"{method}Trainer")(model, args, None, PAIRS if method == "DPO" else ROWS, peft_config=adapter)


@torch.no_grad()
def outputs(trainer):
    """Some logits, and the losses so far."""
    return trainer.model.eval()(input_ids=torch.tensor([[3, 4, 9]])).logits[0, -1, :4].tolist() + tiny.logged(trainer)


def expected(name, stage):
    return pytest.approx(json.loads((RELEASED / name / "expected.json").read_text())[stage], abs=1e-3)


def released_checkpoints_resume(backend):
    for name in (backend, f"{backend}-qwen3_5"):
        (resumed := trainer(name, backend)).train(resume_from_checkpoint=f"released/{name}")
        assert outputs(resumed) == expected(name, "resumed")
