"""Folders as other libraries lay them out, written here tensor by tensor."""

import json
import os
from pathlib import Path

import pytest
import torch
from peft import get_peft_model
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModelForCausalLM

from hf_rlhf_trainers import (
    AutoModelForCausalLMWithValueHead,
    AutoModelForSeq2SeqLMWithValueHead,
    CriticModel,
    RewardModel,
    RewardScorer,
)

from .. import tiny

Causal = AutoModelForCausalLMWithValueHead
IDS = torch.tensor([[*tiny.tokenizer().encode(" the cat sat"), tiny.EOS]])


def write(file, tensors):
    Path(file).parent.mkdir(exist_ok=True)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, file, {"format": "pt"}) if file.endswith(".safetensors") else torch.save(tensors, file)


def linear(bias=True):
    return nn.Linear(32, 1, bias=bias)


def mlp(outputs=1):
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, outputs))


def full(file, prefix, head, head_prefix, model=None, **others):
    model = model or tiny.language_model(tie_word_embeddings=True)
    write(f"saved/{file}", model.state_dict(prefix=prefix) | head.state_dict(prefix=head_prefix) | others)
    model.config.save_pretrained("saved")
    return model, head


def beside(file, head, head_prefix, adapter):
    model = AutoModelForCausalLM.from_pretrained(tiny.saved(tiny.language_model()))
    model = get_peft_model(model, tiny.lora(task_type="CAUSAL_LM")) if adapter else model
    model.save_pretrained("saved")
    write(f"saved/{file}", head.state_dict(prefix=head_prefix))
    return model, head


def ilql():
    others = {f"ilql_heads.{name}.0.": mlp(tiny.VOCABULARY) for name in ("q_heads", "target_q_heads")}
    tensors = {key: value for prefix, head in others.items() for key, value in head.state_dict(prefix=prefix).items()}
    return full("pytorch_model.bin", "base_model.", mlp(), "ilql_heads.v_head.", **tensors)


FORMATS = {
    "trl": lambda: full("model.safetensors", "", linear(), "v_head.summary."),
    "trl_pickle": lambda: full("pytorch_model.bin", "", linear(), "v_head.summary."),
    "trl_zero3": lambda: full("model.safetensors", "pretrained_model.", linear(), "v_head.summary."),
    "trl_peft": lambda: beside("pytorch_model.bin", linear(), "v_head.summary.", adapter=True),
    "llama_factory": lambda: beside("value_head.safetensors", linear(), "v_head.summary.", adapter=False),
    "llama_factory_peft": lambda: beside("value_head.bin", linear(), "v_head.summary.", adapter=True),
    "chatglm_peft": lambda: beside("value_head.bin", linear(), "summary.", adapter=True),
    "trlx": lambda: full("pytorch_model.bin", "base_model.", mlp(), "v_head."),
    "trlx_peft": lambda: beside("pytorch_model.bin", mlp(), "v_head.", adapter=True),
    "trlx_ilql": ilql,
}


class Trap:
    def __reduce__(self):
        return os.mkdir, ("a pickle was run",)


def assert_opens_as(model, head, **options):
    tiny.tokenizer().save_pretrained("saved")
    output = model(IDS, output_hidden_states=True)
    values = head(output.hidden_states[-1])[..., 0]
    ours = Causal.from_pretrained("saved", **options)
    torch.testing.assert_close((ours(IDS).logits, ours(IDS).value), (output.logits, values))
    torch.testing.assert_close(RewardModel.from_pretrained("saved", **options)(IDS), values[:, -1])
    torch.testing.assert_close(CriticModel.from_pretrained("saved", **options)(IDS), values[:, :-1])
    assert RewardScorer.from_pretrained("saved", **options)([" the cat sat"]) == pytest.approx(
        values[:, -1].tolist(), abs=1e-5
    )
    return ours


@pytest.mark.parametrize("checkpoint_format", FORMATS)
def test_a_format_opens_and_is_saved_again_as_a_standard_one(checkpoint_format, notices):
    model, head = FORMATS[checkpoint_format]()
    torch.save(Trap(), "saved/training_args.bin")
    ours = assert_opens_as(model, head)
    assert any("Q heads are left out" in notice for notice in notices()) == (checkpoint_format == "trlx_ilql")

    ours.save_pretrained("again")
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("again")(IDS).logits, model(IDS).logits)
    torch.testing.assert_close(Causal.from_pretrained("again")(IDS).value, ours(IDS).value)
    assert not Path("a pickle was run").exists()


def test_an_encoder_decoder_from_trlx_opens():
    model, head = full("pytorch_model.bin", "base_model.", mlp(), "v_head.", tiny.language_model("t5"))
    expected = model(IDS, decoder_input_ids=IDS, output_hidden_states=True)
    found = AutoModelForSeq2SeqLMWithValueHead.from_pretrained("saved")(IDS, decoder_input_ids=IDS)
    torch.testing.assert_close(found.logits, expected.logits)
    torch.testing.assert_close(found.value, head(expected.decoder_hidden_states[-1])[..., 0])


def test_trainable_parameters_alone_need_their_base():
    model, head = AutoModelForCausalLM.from_pretrained(tiny.saved(tiny.language_model())), linear()
    model.model.layers[1].mlp.up_proj.weight.data += 0.1
    write("saved/pytorch_model.bin", model.model.layers[1].state_dict(prefix="model.layers.1."))
    write("saved/value_head.bin", head.state_dict(prefix="summary."))
    torch.save(Trap(), "saved/finetuning_args.bin")
    with pytest.raises(ValueError, match="pass base_model"):
        Causal.from_pretrained("saved")
    assert_opens_as(model, head, base_model="base")
    assert not Path("a pickle was run").exists()


def test_the_frozen_head_of_trlx_is_the_reference():
    before, after = (
        tiny.language_model("gpt2", tie_word_embeddings=False),
        tiny.language_model("gpt2", tie_word_embeddings=False),
    )
    parts = {"decoder_blocks.0": "transformer.h.1", "final_norm": "transformer.ln_f", "lm_head": "lm_head"}
    frozen = {}
    for theirs, name in parts.items():
        frozen |= before.get_submodule(name).state_dict(prefix=f"frozen_head.{theirs}.")
        for weight in after.get_submodule(name).parameters():
            weight.data += 0.1 * torch.randn_like(weight)
    model = assert_opens_as(*full("pytorch_model.bin", "base_model.", mlp(), "v_head.", after, **frozen))
    model.save_pretrained("again")
    for each in (model, Causal.from_pretrained("again")):
        assert each.num_layers_unfrozen == 1
        torch.testing.assert_close(each.forward_hydra(IDS).logits, before(IDS).logits)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("score", {"value_head_prefix": "score", "normalize_reward": False}),
        ("value_head", {"value_head_prefix": "value_head", "normalize_reward": True, "mean": 0.5, "std": 4.0}),
        ("value_head", {"normalize_reward": True}),
        ("score", {"normalize_reward": False, "mean": 0.5, "std": 4.0}),
    ],
)
def test_a_reward_model_from_openrlhf_opens(name, settings):
    backbone, head = full("model.safetensors", "model.", linear(bias=False), f"{name}.", tiny.language_model().model)
    config = json.loads(Path("saved/config.json").read_text()) | settings | {"architectures": ["RewardModel"]}
    Path("saved/config.json").write_text(json.dumps(config))
    tiny.tokenizer().save_pretrained("saved")
    score = head(backbone(IDS)[0][0, -1]).item()
    score = (score - settings.get("mean", 0)) / settings.get("std", 1) if settings["normalize_reward"] else score
    model = RewardModel.from_pretrained("saved")
    assert (model.head_name, model(IDS).item()) == (name, pytest.approx(score, abs=1e-5))
    assert RewardScorer.from_pretrained("saved")([" the cat sat"]) == pytest.approx([score], abs=1e-5)


@pytest.mark.parametrize("load", [RewardModel.from_pretrained, RewardScorer.from_pretrained])
def test_a_lora_save_of_openrlhf_is_refused_because_it_lacks_the_head(load):
    model, _ = beside("unused.safetensors", linear(), "", adapter=True)
    model.config.value_head_prefix = "score"
    model.config.save_pretrained("saved")
    with pytest.raises(ValueError, match="OpenRLHF's LoRA saves leave theirs out"):
        load("saved")


@pytest.mark.parametrize("checkpoint_format", ["trl_pickle", "trl_peft", "chatglm_peft", "trlx"])
@pytest.mark.parametrize("load", [Causal.from_pretrained, RewardScorer.from_pretrained])
def test_a_pickle_of_more_than_tensors_is_never_run(checkpoint_format, load):
    FORMATS[checkpoint_format]()
    file = next(Path("saved").glob("*.bin"))
    torch.save({**torch.load(file), "trap": Trap()}, file)
    with pytest.raises(ValueError, match=f"{file.name} .* never run"):
        load("saved")
    assert not Path("a pickle was run").exists()
