"""The strategy that `hf-rlhf check` expects, against the one that a trainer finds for the real weights."""

from pathlib import Path

import pytest
import torch

from hf_rlhf_trainers import DPOTrainer, RewardTrainer, SFTTrainer
from hf_rlhf_trainers.checking import strategy
from hf_rlhf_trainers.cli import main

from .. import commands, tiny

TRAINERS = {"sft": SFTTrainer, "reward": RewardTrainer, "dpo": DPOTrainer}
QUICK = [("sft", "llama"), ("dpo", "bloom"), ("reward", "lfm2"), ("reward", "big_bird")]
ENCODERS = ("bert", "roberta", "fnet", "big_bird")
CASES = [(task, kind) for task in ("sft", "reward") for kind in tiny.CONFIGS if task != "sft" or kind not in ENCODERS]
CASES += [("dpo", kind) for kind in tiny.STRATEGIES]


def check(task, model, capsys, *flags):
    data = commands.jsonl(commands.ROWS[task][:2])
    assert main(["check", "--task", task, "--model", model, "--data", data, *flags]) == 0
    return {line[:26].strip(): line[26:] for line in capsys.readouterr().out.splitlines()}


@pytest.mark.parametrize(
    ("task", "kind"), [pytest.param(*case, marks=[] if case in QUICK else pytest.mark.exhaustive) for case in CASES]
)
def test_check_says_what_training_logs_without_reading_weights(task, kind, capsys):
    model = tiny.saved(tiny.reward_model(kind) if kind in ENCODERS else tiny.language_model(kind))
    path = TRAINERS[task](model, tiny.arguments()).compute_path
    Path(model, "model.safetensors").unlink()
    lines = check(task, model, capsys)
    assert (lines["strategy"], lines.get("training will log", "")) == (path.strategy, path.notice)


def test_a_kind_of_layer_that_comes_late_is_tested_too():
    layers = {"num_hidden_layers": 6, "layer_types": [*["full_attention"] * 4, "conv", "full_attention"]}
    model = tiny.saved(tiny.language_model("lfm2", **layers))
    assert strategy.expected_path("sft", model).strategy == "shared_states"


@pytest.mark.exhaustive
def test_a_model_far_larger_than_memory_is_tested_in_little(monkeypatch):
    sizes = {"num_hidden_layers": 40, "num_local_experts": 4096, "hidden_size": 1024, "intermediate_size": 1024}
    tiny.config("mixtral", **sizes).save_pretrained("huge")  # 2 TB in float32.
    monkeypatch.setattr(strategy, "_MAX_POOL", 2**21)  # Below the router's size, as a large vocabulary's table is.
    assert strategy.expected_path("sft", "huge").strategy == "packed"


def test_an_adapter_that_needs_padded_batches_counts(capsys):
    adapter = {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 2}
    trainer = SFTTrainer(tiny.saved(tiny.language_model()), tiny.arguments(), peft_config=adapter)
    trainer.save_model("adapter")
    assert check("sft", "adapter", capsys)["training will log"] == trainer.compute_path.notice != ""


def test_a_model_that_cannot_be_tested_gets_no_strategy_and_its_data_is_still_checked(capsys, monkeypatch):
    model = tiny.saved(tiny.language_model())
    assert "strategy" not in check("sft", model, capsys, "--no_strategy")
    monkeypatch.setattr(torch.nn.Embedding, "forward", lambda *_: 1 / 0)
    lines = check("sft", model, capsys)
    assert lines["strategy"].startswith("unknown, because")
    assert lines["rows"].startswith("2: 2 usable")
