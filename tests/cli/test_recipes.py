"""Each recipe runs through its command, on a tiny model of its architecture with that family's chat template."""

import io
import re
import sys
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file

from hf_rlhf_trainers import SFTArguments, SFTTrainer
from hf_rlhf_trainers.cli import main

from .. import commands, launching, published, tiny
from ..data.test_published_templates import FILES, tokenizer_for
from ..distributed import backends

RECIPES = launching.ROOT / "examples/recipes"
# Each family's architecture and chat template, and the one recipe that is tested by default.
FAMILIES = {
    "qwen3.5": ("qwen3_5", "qwen3_5_think", "grpo"),
    "qwen3.6-moe": ("qwen3_5_moe", "qwen3_6", "sft"),
    "gemma4": ("gemma4", "gemma4", "reward"),
    "gpt-oss": ("gpt_oss", "gptoss", "dpo"),
    "llama3": ("llama", "llama3_1", "reward"),
    "lfm2.5": ("lfm2", "lfm2_2_5_v4", "sft"),
}
CASES = [
    pytest.param(family, method, marks=[pytest.mark.exhaustive] * (method != FAMILIES[family][2]))
    for family, method in sorted((file.parent.name, file.stem) for file in RECIPES.glob("*/*.yaml"))
]
pytestmark = pytest.mark.skipif(not FILES, reason="needs trl, for its chat templates")


def save_tiny_model(family):
    kind, tokenizer = FAMILIES[family][0], tokenizer_for(FAMILIES[family][1])
    sizes = {"vocab_size": len(tokenizer) + tiny.VOCABULARY, "max_position_embeddings": 4096}
    if kind == "gpt_oss":
        published.save_in_mxfp4("base", tokenizer, **sizes)
        return "base"
    sizes |= {"vocab_size_per_layer_input": sizes["vocab_size"]} if kind == "gemma4" else {}
    return tiny.saved(
        (published.model if kind in published.KINDS else tiny.language_model)(kind, **sizes), "base", tokenizer
    )


def rows(method):
    for pair in tiny.pairs(4):
        prompt = [{"role": "user", "content": pair["prompt"]}]
        answers = {name: [{"role": "assistant", "content": pair[name]}] for name in ("chosen", "rejected")}
        others = {"sft": {"messages": prompt + answers["chosen"]}, "grpo": {"prompt": prompt, "answer": "7"}}
        yield others.get(method, {"prompt": prompt, **answers})


def length(completions):
    return [len(str(each)) for each in completions]


@pytest.mark.parametrize(("family", "method"), CASES)
def test_a_recipe_trains_a_model_that_the_commands_open(family, method, notices, monkeypatch, capsys):
    recipe = yaml.safe_load((file := RECIPES / family / f"{method}.yaml").read_text())
    save_tiny_model(family)
    flags = ["--model=base", f"--train_data={commands.jsonl(rows(method))}", "--use_cpu", "--max_steps=2"]
    if method == "grpo":  # A random model is never right, so it takes a second reward to give a gradient.
        pytest.importorskip("math_verify")
        flags += ["--max_completion_length=3", "--gradient_accumulation_steps=4"]
        flags += ["--reward_funcs", *recipe["reward_funcs"], f"{__name__}:length"]
    assert main([method, str(file), *flags]) == 0
    output = Path(recipe["output_dir"])
    assert not [notice for notice in notices() if "experts frozen" in notice]

    weights = commands.saved_weights(output)
    if "lora_rank" in recipe:
        updates = {name: weight for name, weight in weights.items() if "lora_B" in name}  # They start at zero.
        assert updates and all(weight.any() for weight in updates.values())
        assert not any(map(published.is_in_tower, updates))
        assert any(".experts." in name for name in updates) == ("target_parameters" in recipe)
    else:
        before = load_file("base/model.safetensors")
        name = next(name for name in weights if name.endswith("conv.in_proj.weight"))
        assert not weights[name].equal(next(before[each] for each in before if each.endswith(name)))

    capsys.readouterr()
    monkeypatch.setattr(sys, "stdin", io.StringIO("the cat\n"))
    models = ["--model=base", f"--reward_model={output}"] if method == "reward" else [f"--model={output}"]
    assert main(["chat", *models, "--max_new_tokens=2", "--use_cpu"]) == 0
    assert ("\nScore: " in capsys.readouterr().out) == (method == "reward")


def test_the_manual_names_each_family_and_its_model():
    page = (launching.ROOT / "docs/recipes.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"^\| .*?/recipes/([\w.-]+)\) \| `(.*?)`", page, re.MULTILINE))
    assert listed == {(file.parent.name, yaml.safe_load(file.read_text())["model"]) for file in RECIPES.glob("*/*")}


def losses(backend):
    """The losses of three steps, which show the first two updates. Every process trains on the same rows."""
    args = backends.arguments(backend, SFTArguments, max_steps=3, learning_rate=1e-2)
    trainer = SFTTrainer("adapter", args, train_dataset=[next(rows("sft"))] * 8)
    trainer.train()
    return tiny.logged(trainer)


@pytest.mark.launch
@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["zero3", "fsdp2"])
@pytest.mark.parametrize("family", ["qwen3.6-moe", "gpt-oss"])
def test_adapted_experts_train_on_sharded_weights_as_on_one_process(family, backend):
    experts = yaml.safe_load((RECIPES / family / "sft.yaml").read_text())["target_parameters"]
    adapter = tiny.lora(target_parameters=experts)  # Saved, since ZeRO-3 would draw other initial weights.
    SFTTrainer(save_tiny_model(family), tiny.arguments(), peft_config=adapter).save_model("adapter")
    ((found, _),) = backends.on_ranks(backend, [losses])
    assert found == pytest.approx(losses(None), rel=1e-4)
