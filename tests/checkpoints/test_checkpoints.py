import json
import logging
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from hf_rlhf_trainers import (
    AutoModelForCausalLMWithValueHead,
    RewardArguments,
    RewardModel,
    RewardScorer,
    RewardTrainer,
    SFTTrainer,
)
from hf_rlhf_trainers.models.precision import loading_dtype

from .. import tiny
from ..tiny import EOS, weights

PAIRS = tiny.pairs(16)
HEAD = "base_model.model.score.modules_to_save.default.weight"
TEXTS = [row["prompt"] + row["chosen"] for row in PAIRS[:5]]


def scores(trainer):
    return trainer.predict([{"text": text} for text in TEXTS]).predictions[:, 0].tolist()


def trained(model, adapter=None, output_dir="out", **options):
    # One batch, as in the scorer: LLM.int8() picks its outliers from a whole batch.
    args = tiny.arguments(output_dir=output_dir, learning_rate=1e-2, per_device_eval_batch_size=8)
    trainer = RewardTrainer(model, args, train_dataset=PAIRS, peft_config=adapter, **options)
    trainer.train()
    trainer.save_model()
    return trainer


def build(task, kind, adapter, **settings):
    dropout = {"attention_dropout": 0.2} if kind == "llama" else {}
    model = tiny.reward_model(kind, **dropout) if task == "reward" else tiny.language_model(kind, **dropout)
    rows = PAIRS if task == "reward" else tiny.completions(16)
    settings |= {"neftune_noise_alpha": 5.0} if task == "sft" else {}
    options = {"train_dataset": rows, "eval_dataset": rows, "processing_class": tiny.tokenizer()}
    args = tiny.arguments(save_strategy="steps", save_steps=2, max_steps=4, learning_rate=1e-2, **settings)
    return (RewardTrainer if task == "reward" else SFTTrainer)(model, args, **options, peft_config=adapter)


# GPT-NeoX and Mixtral are stored under other names than they have in memory; GPT-2's and T5's heads are tied.
CELLS = [
    *[("reward", kind, None) for kind in ("llama", "mixtral", "bert")],
    *[("sft", kind, None) for kind in ("llama", "gpt2", "gpt_neox", "mixtral", "t5")],
    *[(task, "llama", tiny.lora(lora_dropout=0.2)) for task in ("reward", "sft")],
    ("reward", "bert", tiny.lora()),
]


@pytest.mark.parametrize(("task", "kind", "adapter"), CELLS)
def test_four_steps_equal_two_and_a_resume_and_two(task, kind, adapter):
    whole = build(task, kind, adapter)
    whole.train()
    resumed = build(task, kind, adapter, output_dir="resumed")
    resumed.train(resume_from_checkpoint="out/checkpoint-2")
    torch.testing.assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=0)
    assert tiny.logged(resumed) == tiny.logged(whole)


@pytest.mark.parametrize(("task", "kind", "adapter"), CELLS)
def test_the_best_model_comes_back_with_backbone_and_head(task, kind, adapter):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "earliness"}
    trainer = build(task, kind, adapter, load_best_model_at_end=True, **settings)
    trainer.add_callback(snapshots := tiny.EarliestIsBest())
    trainer.train()
    assert tiny.relative_error(*snapshots.weights) > 1e-3
    torch.testing.assert_close(weights(trainer.model), snapshots.weights[0], rtol=0, atol=0)


def test_resuming_from_a_checkpoint_that_lacks_a_tensor_raises():
    build("reward", "llama", None).train()
    file = "out/checkpoint-2/model.safetensors"
    save_file(
        {name: value for name, value in load_file(file).items() if name != "score.weight"}, file, {"format": "pt"}
    )
    with pytest.raises(ValueError, match=r"lacks \['score.weight'\]"):
        build("reward", "llama", None).train(resume_from_checkpoint="out/checkpoint-2")


@pytest.mark.launch
def test_models_reload_in_a_new_process_under_another_seed():
    decoder, encoder = tiny.saved(tiny.language_model()), "encoder"
    tiny.saved(transformers.AutoModelForMaskedLM.from_config(tiny.config("bert")), encoder)  # It has no pooler.
    runs = {"full": (decoder, None), "lora": (decoder, tiny.lora()), "encoder_lora": (encoder, tiny.lora())}
    four_bit = {"num_labels": 1, "quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True)}
    runs |= {
        "qlora": (AutoModelForSequenceClassification.from_pretrained(decoder, **four_bit), tiny.lora()),
        "with_head": (RewardModel.from_backbone(encoder), None),
        "with_head_lora": (RewardModel.from_backbone(decoder), tiny.lora()),
        "with_head_qlora": (RewardModel.from_backbone(decoder, load_in_4bit=True, lora_rank=2), None),
        "value_head_8bit": (AutoModelForCausalLMWithValueHead.from_pretrained(decoder, load_in_8bit=True), tiny.lora()),
    }
    expected = {folder: scores(trained(*run, output_dir=folder)) for folder, run in runs.items()}
    program = (
        "import json, torch; from hf_rlhf_trainers import RewardScorer; torch.manual_seed(99);"
        f"print(json.dumps({{folder: RewardScorer.from_pretrained(folder)({TEXTS!r}) for folder in {list(runs)!r}}}))"
    )
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True, timeout=300)
    assert json.loads(output.stdout.splitlines()[-1]) == {
        name: pytest.approx(each, abs=1e-5) for name, each in expected.items()
    }


def test_the_head_trains_under_lora_and_the_merged_model_is_a_stock_one():
    base = tiny.saved(tiny.language_model(pad_token_id=None), text_tokenizer=tiny.tokenizer(pad="</s>"))
    trainer = trained(base, {"r": 2, "target_modules": ["q_proj"]})
    head = trainer.model.get_base_model().score
    assert not torch.equal(head.modules_to_save["default"].weight, head.original_module.weight)
    assert not Path("out/model.safetensors").exists()

    tokenizer = AutoTokenizer.from_pretrained("out")
    stock = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1, pad_token_id=tokenizer.pad_token_id)
    PeftModel.from_pretrained(stock, "out").merge_and_unload().save_pretrained("merged")
    batch = tokenizer([text + tokenizer.eos_token for text in TEXTS], padding=True, return_tensors="pt")
    found = AutoModelForSequenceClassification.from_pretrained("merged")(**batch).logits[:, 0]
    assert found.tolist() == pytest.approx(scores(trainer), abs=1e-5)


def one_special_token():
    """Like GPT-2's tokenizer, which has nothing but EOS to pad with."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(special_tokens=["</s>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    backend.train_from_iterator([" ".join(tiny.WORDS)], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="</s>")


@pytest.mark.parametrize(
    "make_tokenizer", [one_special_token, lambda: tiny.tokenizer(pad="</s>"), lambda: tiny.tokenizer(pad=None)]
)
def test_the_stock_class_gives_the_same_scores_when_pad_was_eos(make_tokenizer):
    original = make_tokenizer()
    trainer = trained(tiny.reward_model("gpt2", pad_token_id=original.pad_token_id), processing_class=make_tokenizer())
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained("out"), AutoTokenizer.from_pretrained("out")
    batch = tokenizer([text + tokenizer.eos_token for text in TEXTS], padding=True, return_tensors="pt")

    assert model.config.pad_token_id == tokenizer.pad_token_id != tokenizer.eos_token_id
    assert model(**batch).logits[:, 0].tolist() == pytest.approx(scores(trainer), abs=1e-5)
    assert tokenizer.encode(" ".join(tiny.WORDS)) == original.encode(" ".join(tiny.WORDS))


def test_the_saved_pad_token_ends_no_tokenised_row():
    rows = [
        {"chosen_ids": [7, 0], "rejected_ids": [7, 8, tiny.VOCABULARY - 1]},
        {"chosen_ids": [EOS], "rejected_ids": [9]},
    ]
    trainer = RewardTrainer(tiny.reward_model(), tiny.arguments(), train_dataset=rows)
    trainer.train()
    trainer.save_model()
    stock = AutoModelForSequenceClassification.from_pretrained("out")
    batch = tiny.padded([ids for row in rows for ids in row.values()], value=stock.config.pad_token_id)
    assert stock(**batch).logits.flatten().tolist() == pytest.approx(
        trainer.predict(rows).predictions.flatten(), abs=1e-5
    )


@pytest.mark.parametrize("adapter", [None, tiny.lora()])
def test_an_sft_checkpoint_opens_with_the_stock_class(adapter):
    base = tiny.saved(tiny.language_model(), text_tokenizer=tiny.tokenizer(chat_template=None))
    rows = [{"messages": [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "dog"}]}]
    trainer = SFTTrainer(base, tiny.arguments(), train_dataset=rows, peft_config=adapter)
    trainer.train()
    trainer.save_model()

    ids = torch.tensor([[5, 6, 7]])
    for model in (AutoModelForCausalLM.from_pretrained("out"), SFTTrainer("out", tiny.arguments()).model):
        torch.testing.assert_close(model(ids).logits, trainer.model(ids).logits)
    assert AutoTokenizer.from_pretrained("out").chat_template == trainer.processing_class.chat_template is not None
    assert not any("packed" in file.read_text() for file in Path("out").glob("*config.json"))


def test_the_arguments_are_saved_as_json_without_secrets():
    args = tiny.arguments(RewardArguments, margin=0.25, max_length=20, hub_token="hf_secret")
    RewardTrainer(tiny.reward_model(), args, processing_class=tiny.tokenizer()).save_model()
    text = Path("out/training_args.json").read_text()
    assert (json.loads(text)["margin"], "hf_secret" in text) == (0.25, False)
    assert json.loads(Path("out/hf_rlhf_trainers.json").read_text()) == {
        "format_version": 1,
        "max_length": 20,
        "dtype": "float32",
        "pad_token_id": 0,
    }


@pytest.mark.parametrize(("content", "message"), [('{"format_version": 2}', "upgrade"), ("{", "damaged")])
def test_metadata_that_cannot_be_read_is_an_error(content, message):
    Path(tiny.saved(tiny.reward_model()), "hf_rlhf_trainers.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        RewardScorer.from_pretrained("base")


def test_scoring_without_a_trained_head_is_an_error():
    base = tiny.saved(tiny.language_model())
    tiny.saved(tiny.reward_model(num_labels=2), "classifier")
    tiny.saved(get_peft_model(AutoModelForCausalLM.from_pretrained(base), tiny.lora(task_type="CAUSAL_LM")), "adapter")
    for folder in (base, "classifier", "adapter"):
        with pytest.raises(ValueError, match="no trained reward head"):
            RewardScorer.from_pretrained(folder)


def test_a_new_head_raises_no_alarm_and_follows_the_seed(notices):
    base, records = tiny.saved(tiny.language_model()), []
    handler = logging.Handler(logging.WARNING)
    handler.emit = records.append
    transformers.logging.add_handler(handler)
    try:
        first, second = (RewardTrainer(base, tiny.arguments()).model.score.weight for _ in range(2))
    finally:
        transformers.logging.remove_handler(handler)
    assert (records, notices()) == ([], [])
    assert torch.equal(first, second)


def test_a_backbone_with_missing_weights_does_raise_the_alarm():
    file = Path(tiny.saved(tiny.language_model()), "model.safetensors")
    save_file(
        {name: value for name, value in load_file(file).items() if name != "model.norm.weight"}, file, {"format": "pt"}
    )
    with pytest.raises(ValueError, match=r"model\.norm\.weight"):
        RewardTrainer("base", tiny.arguments())


def test_training_goes_on_from_a_saved_adapter():
    first = trained(tiny.saved(tiny.language_model()), tiny.lora())
    second = RewardTrainer("out", tiny.arguments(output_dir="more"), train_dataset=PAIRS)
    assert scores(second) == pytest.approx(scores(first))
    assert tiny.current_gradients(second.model).keys() == tiny.current_gradients(first.model).keys()


@pytest.mark.parametrize("trainer_class", [RewardTrainer, SFTTrainer])
def test_nothing_trains_in_fp16(trainer_class, notices):
    model = (tiny.reward_model if trainer_class is RewardTrainer else tiny.language_model)().half()
    by_name = trainer_class(tiny.saved(model), tiny.arguments()).model
    assert ({weight.dtype for weight in by_name.parameters()}, notices()) == ({torch.float32}, [])
    assert {weight.dtype for weight in trainer_class(model, tiny.arguments()).model.parameters()} == {torch.float32}
    assert "fp16" in notices()[0]


def test_a_frozen_base_is_bf16_on_a_gpu_only(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    found = [loading_dtype(frozen, torch.device(device)) for frozen in (True, False) for device in ("cuda", "cpu")]
    assert found == [torch.bfloat16, torch.float32, torch.float32, torch.float32]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_adapter_and_its_head_are_fp32_over_a_half_precision_base(dtype):
    base = AutoModelForSequenceClassification.from_pretrained(
        tiny.saved(tiny.language_model()), num_labels=1, dtype=dtype
    )
    trainer = trained(base, tiny.lora(modules_to_save=["embed_tokens"]))
    found = {(weight.requires_grad, weight.dtype) for weight in trainer.model.parameters()}
    assert found == {(True, torch.float32), (False, dtype)}
    assert trainer.compute_path.fast
    torch.testing.assert_close(weights(RewardScorer.from_pretrained("out").model)[HEAD], weights(trainer.model)[HEAD])
    assert RewardScorer.from_pretrained("out")(TEXTS) == pytest.approx(scores(trainer), abs=0.02)


def test_scoring_without_a_tokenizer_is_an_error():
    tiny.reward_model("gpt_neox").save_pretrained("bare")
    with pytest.raises(ValueError, match="holds no tokenizer"):
        RewardScorer.from_pretrained("bare")


def test_an_ordinary_token_never_becomes_the_saved_pad_token():
    tokenizer, text = one_special_token(), "the cat sat"
    ordinary, ids = tokenizer.convert_tokens_to_ids("t"), tokenizer.encode(text)
    trained(tiny.reward_model("gpt2", pad_token_id=ordinary), processing_class=tokenizer)
    assert AutoTokenizer.from_pretrained("out").encode(text) == ids


def test_an_adapter_over_resized_embeddings_reloads():
    model = AutoModelForSequenceClassification.from_pretrained(tiny.saved(tiny.language_model()), num_labels=1)
    model.resize_token_embeddings(tiny.VOCABULARY + 8)
    trainer = trained(model, tiny.lora())
    assert RewardScorer.from_pretrained("out")(TEXTS) == pytest.approx(scores(trainer), abs=1e-5)


def test_a_reward_model_starts_from_a_fine_tuned_adapter():
    tuned = SFTTrainer(tiny.saved(tiny.language_model()), tiny.arguments(output_dir="sft"), peft_config=tiny.lora())
    tuned.save_model()
    started, ids = RewardTrainer("sft", tiny.arguments()).model, torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(*(each.get_base_model().model(ids).last_hidden_state for each in (started, tuned.model)))
    trainer = trained("sft")
    assert RewardScorer.from_pretrained("out")(TEXTS) == pytest.approx(scores(trainer), abs=1e-5)


def test_a_module_that_a_script_attached_is_restored_beside_renamed_weights():
    trainers = [build("sft", "gpt_neox", None, output_dir=folder) for folder in ("out", "resumed")]
    for seed, trainer in enumerate(trainers):
        torch.manual_seed(seed)
        trainer.model.attached = torch.nn.Linear(2, 2)
    trainers[0].train()
    trainers[1].train(resume_from_checkpoint="out/checkpoint-2")
    torch.testing.assert_close(*(weights(trainer.model) for trainer in trainers), rtol=0, atol=0)


def test_noise_given_to_the_constructor_is_among_the_saved_arguments():
    SFTTrainer(tiny.language_model(), tiny.arguments(), neftune_noise_alpha=5).save_model()
    assert json.loads(Path("out/training_args.json").read_text())["neftune_noise_alpha"] == 5
