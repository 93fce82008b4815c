"""`hf-rlhf export`."""

import copy
import re
from pathlib import Path

import pytest
import torch
from peft import PromptTuningConfig
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    FineGrainedFP8Config,
    Mxfp4Config,
)

from hf_rlhf_trainers import (
    AutoModelForCausalLMWithValueHead,
    AutoModelForSeq2SeqLMWithValueHead,
    RewardArguments,
    RewardModel,
    RewardScorer,
    RewardTrainer,
    SFTArguments,
    SFTTrainer,
)
from hf_rlhf_trainers.cli import main

from .. import published, tiny

Causal = AutoModelForCausalLMWithValueHead
TEXTS = [row["prompt"] + row["chosen"] for row in tiny.pairs(5)]
IDS = torch.tensor([[5, 6, 7, 8]])


def base(kind="llama", **overrides):
    return tiny.saved(tiny.language_model(kind, **overrides))


def trained_reward(model, adapter=None, **settings):
    args = tiny.arguments(RewardArguments, learning_rate=1e-2, **settings)
    trainer = RewardTrainer(model, args, train_dataset=tiny.pairs(), peft_config=adapter)
    trainer.train()
    trainer.save_model()
    return trainer.predict([{"text": text} for text in TEXTS]).predictions[:, 0].tolist()


def trained_language(model, adapter=None, **settings):
    args = tiny.arguments(SFTArguments, learning_rate=1e-2, **settings)
    trainer = SFTTrainer(model, args, train_dataset=tiny.completions(), peft_config=adapter)
    trainer.train()
    trainer.save_model()
    return trainer.model.eval()


@pytest.fixture
def export(capsys):
    def run(*flags, status=0):
        capsys.readouterr()
        assert main(["export", "--model", "out", "--output_dir", "plain", *flags]) == status
        printed = capsys.readouterr()
        assert Path("plain/model.safetensors").exists() == (status == 0)
        return printed.err if status else re.findall("Differs: (.*)", printed.out)

    return run


def stock_scores():
    Path("base").rename("gone")
    model, report = AutoModelForSequenceClassification.from_pretrained("plain", output_loading_info=True)
    assert not any(report.values())
    tokenizer = AutoTokenizer.from_pretrained("plain")
    batch = tokenizer([text + tokenizer.eos_token for text in TEXTS], padding=True, return_tensors="pt")
    return model(**batch).logits[:, 0].tolist()


@pytest.mark.parametrize("adapter", [None, tiny.lora(), tiny.lora(use_dora=True, modules_to_save=["norm"])])
@pytest.mark.parametrize("wrap", [str, RewardModel.from_backbone])
def test_a_merged_reward_model_gives_the_same_scores_in_the_stock_class(wrap, adapter, export):
    expected = trained_reward(wrap(base(pad_token_id=None)), adapter)
    assert export() == []
    assert stock_scores() == pytest.approx(expected, abs=1e-5)


def test_a_qlora_adapter_is_merged_into_the_unquantised_base(export):
    quantised = trained_reward(RewardModel.from_backbone(base(), load_in_4bit=True, lora_rank=2))
    unquantised = RewardScorer.from_pretrained("out", load_in_4bit=False)(TEXTS)
    assert unquantised != pytest.approx(quantised, abs=1e-3)
    (difference,) = export()
    assert "4-bit base" in difference
    assert stock_scores() == pytest.approx(unquantised, abs=1e-5)


@pytest.mark.parametrize(
    "adapter", [pytest.param(None, marks=pytest.mark.exhaustive), tiny.lora(target_parameters=["experts.down_proj"])]
)
def test_a_model_stored_in_mxfp4_trains_and_exports_as_its_unpacked_weights_do(adapter, export):
    tiny.saved(published.save_in_mxfp4("base"), "unpacked")
    expected = trained_language("unpacked", copy.deepcopy(adapter), output_dir="other")(IDS).logits
    torch.testing.assert_close(trained_language("base", copy.deepcopy(adapter))(IDS).logits, expected)
    assert export() == []
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("plain")(IDS).logits, expected)


def test_a_model_that_the_script_unpacked_is_saved_whole():
    for save, config in ((published.save_in_mxfp4, Mxfp4Config), (published.save_in_fp8, FineGrainedFP8Config)):
        save("base")
        options = {"quantization_config": config(dequantize=True)}
        trained, wrapped = (AutoModelForCausalLM.from_pretrained("base", **options).float() for _ in range(2))
        trained_language(trained, output_dir=f"{config.__name__}/trained")
        Causal.from_pretrained(wrapped).save_pretrained(f"{config.__name__}/wrapped")
        for name, model in (("trained", trained), ("wrapped", wrapped)):
            opened = AutoModelForCausalLM.from_pretrained(f"{config.__name__}/{name}")
            torch.testing.assert_close(opened.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_weights_unpacked_from_mxfp4_have_the_dtype_that_was_asked_for():
    published.save_in_mxfp4("base")
    for dtype in (torch.float32, torch.bfloat16):
        args = tiny.arguments(SFTArguments, model_init_kwargs={"dtype": dtype})
        trainer = SFTTrainer("base", args, train_dataset=tiny.completions())
        assert {weight.dtype for weight in trainer.model.parameters()} == {dtype}


@pytest.mark.parametrize(("has_bias", "normalises"), [(True, False), (False, True), (True, True)])
def test_what_the_stock_class_cannot_express_is_said_exactly(has_bias, normalises, export):
    model = Causal.from_pretrained(base()) if has_bias else RewardModel.from_backbone(base())
    if has_bias:
        model.v_head.summary.bias.data.fill_(3.0)
    expected = trained_reward(model, tiny.lora(), normalize_reward=normalises)
    (difference,) = export()
    assert ("bias" in difference, "normalisation" in difference) == (has_bias, normalises)
    mean, std = map(float, re.search(r"mean = (\S+) and std = (\S+);", difference).groups())
    assert [(logit - mean) / std for logit in stock_scores()] == pytest.approx(expected, abs=1e-4)
    assert RewardScorer.from_pretrained("plain")(TEXTS) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "adapter",
    [
        tiny.lora(),
        tiny.lora(target_modules=["q_proj", "embed_tokens"]),
        tiny.lora(target_modules=["lm_head"]),
        tiny.lora(modules_to_save=["lm_head"]),
        tiny.lora(trainable_token_indices=[5, 6]),
    ],
)
def test_a_merged_language_model_with_tied_embeddings_gives_the_same_logits(adapter, export):
    model = trained_language(base(tie_word_embeddings=True), adapter)
    assert export() == []
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("plain")(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("options", [{"peft_config": tiny.lora()}, {"num_layers_unfrozen": 1}])
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_policy_is_exported_without_its_head(kind, options, export):
    ours, stock = (
        (AutoModelForSeq2SeqLMWithValueHead, AutoModelForSeq2SeqLM) if kind == "t5" else (Causal, AutoModelForCausalLM)
    )
    model = trained_language(ours.from_pretrained(base(kind), **options), save_only_trainable=True)
    (difference,) = export()
    assert "value head" in difference
    inputs = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if kind == "t5" else {})
    torch.testing.assert_close(stock.from_pretrained("plain")(**inputs).logits, model(**inputs).logits)


def test_rounding_to_half_precision_is_said(export):
    expected = trained_reward(base(), tiny.lora())
    (difference,) = export("--dtype", "bfloat16")
    assert "Rounding to bfloat16" in difference
    assert stock_scores() == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    ("train", "flags", "message"),
    [
        (lambda: trained_reward(Causal.from_pretrained(base(), value_head_type="mlp")), [], "is an MLP"),
        (lambda: trained_reward(RewardModel.from_backbone(base("t5"))), [], "no t5 classifier that is one linear"),
        (lambda: trained_reward(base()), ["--task", "language"], "is a reward model"),
        (lambda: trained_language(base()), ["--task", "reward"], "no trained reward head"),
        (lambda: trained_language(base(), PromptTuningConfig(num_virtual_tokens=2)), [], "prompt-learning adapter"),
    ],
)
def test_what_cannot_be_exported_is_refused(train, flags, message, export):
    train()
    assert message in export(*flags, status=2)


def test_another_librarys_value_head_needs_a_task(export):
    expected = trained_reward(Causal.from_pretrained(base()))
    Path("out/hf_rlhf_trainers.json").unlink()
    assert "Pass --task" in export(status=2)
    export("--task", "reward")
    assert RewardScorer.from_pretrained("plain")(TEXTS) == pytest.approx(expected, abs=1e-5)


def test_nothing_is_overwritten(export):
    trained_reward(base())
    Path("plain").mkdir()
    Path("plain/notes.txt").touch()
    assert "not empty" in export(status=2)
