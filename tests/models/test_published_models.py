"""Text training of models that are published with a vision tower."""

import itertools
import json
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from hf_rlhf_trainers import (
    AutoModelForCausalLMWithValueHead,
    RewardArguments,
    RewardModel,
    RewardScorer,
    RewardTrainer,
)
from hf_rlhf_trainers.cli import main

from .. import commands, online, published, tiny
from ..online import sft
from ..published import KINDS, is_in_tower

IDS = torch.tensor([[5, 60, 7, 80, 9]])
DECAYING = {"learning_rate": 1e-2, "weight_decay": 0.5, "max_steps": 2}


def base(kind):
    return tiny.saved(online.stopping(published.model(kind)))


def stock(folder="base"):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS).logits


def tower(model):
    return {name: weight for name, weight in tiny.weights(model).items() if is_in_tower(name)}


def cells(*choices, one_in):
    """Every combination for `make test-all`. `make test` runs `one_in` so many, in which each choice appears."""
    combinations = (zip(*each, strict=True) for each in itertools.product(*map(enumerate, choices)))
    return [
        pytest.param(*values, marks=pytest.mark.exhaustive if sum(numbers) % one_in else ())
        for numbers, values in combinations
    ]


METHODS = {name: build for name, build in online.METHODS.items() if name != "reward"}
FORMS = ["name full", "live lora", "name lora", "live full"]


@pytest.mark.parametrize(("kind", "method", "form"), cells(KINDS, METHODS, FORMS, one_in=4))
def test_a_save_opens_in_the_published_class_with_its_tower_unchanged(kind, method, form):
    adapter = "lora" in form or None
    folder, options = base(kind), {"peft_config": adapter and {"r": 2, "target_modules": "all-linear"}}
    trainer = METHODS[method](folder if "name" in form else stock(), options, **DECAYING)
    trainer.train()
    trainer.save_model()
    assert not any("lora" in name for name in tower(trainer.model))
    assert tiny.logged(trainer, "ratio")[:1] in ([], [pytest.approx(1, abs=1e-4)])

    reopened = peft.PeftModel.from_pretrained(stock(), "out").merge_and_unload() if adapter else stock("out")
    assert type(reopened) is type(stock())
    torch.testing.assert_close(logits(reopened), logits(trainer.model), rtol=1e-3, atol=1e-4)
    assert not torch.allclose(logits(reopened), logits(stock()), atol=1e-3)
    torch.testing.assert_close(tower(reopened), tower(stock()), rtol=0, atol=0)
    assert adapter or json.loads(Path("out/config.json").read_text())["architectures"] == [type(stock()).__name__]


@pytest.mark.parametrize("kind", KINDS)
def test_an_accumulated_and_checkpointed_step_has_the_gradient_of_one_row_at_a_time(kind):
    rows, settings = tiny.tokenized(6), {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    trainer = sft(
        base(kind), {"train_dataset": rows}, gradient_checkpointing=True, max_grad_norm=0, max_steps=1, **settings
    )
    (found,) = online.gradients(trainer)
    model, labels = stock(), sum(label != -100 for row in rows for label in row["labels"])
    loss = sum(tiny.nll_alone(model, row["input_ids"], row["labels"]) for row in rows) / labels
    expected = {name: each for name, each in tiny.gradients(model, loss).items() if not is_in_tower(name)}
    assert tiny.relative_error(found, expected) < 1e-4
    assert all(weight.requires_grad for weight in trainer.model.parameters())  # For a later run with images.


@pytest.mark.parametrize("kind", KINDS)
def test_predictions_equal_the_stock_classs(kind):
    rows = tiny.tokenized(5)
    found = sft(base(kind), predict_with_generate=True, max_new_tokens=4).predict(rows).predictions.tolist()
    for row, tokens in zip(rows, found, strict=True):
        prompt = torch.tensor([row["input_ids"][: row["labels"].count(-100)]])
        expected = stock().generate(prompt, max_new_tokens=4)[0, prompt.shape[1] :].tolist()
        assert tokens[: len(expected)] == expected


WITHOUT_CLASSIFIER = ["lfm2", "mamba", "recurrent_gemma"]


@pytest.mark.parametrize(("kind", "form"), cells(KINDS + WITHOUT_CLASSIFIER, FORMS, one_in=4))
def test_any_causal_model_becomes_a_reward_model_that_reopens_resumes_and_exports(kind, form):
    adapter = "lora" in form or None

    def trainer():
        live = stock() if kind in KINDS else transformers.AutoModelForCausalLM.from_pretrained("base")
        args = tiny.arguments(RewardArguments, save_strategy="steps", save_steps=1, **DECAYING)
        options = {"train_dataset": tiny.pairs(), "peft_config": adapter and {"r": 2, "target_modules": "all-linear"}}
        return RewardTrainer("base" if "name" in form else live, args, **options)

    tiny.saved(published.model(kind) if kind in KINDS else tiny.language_model(kind))
    (whole := trainer()).train()
    whole.save_model()
    texts = [row["prompt"] + row["chosen"] for row in tiny.pairs(4)]
    expected = pytest.approx([row["score"] for row in whole.predict([{"text": each} for each in texts]).rows], abs=1e-4)
    assert not any("lora" in name for name in tower(whole.model))
    assert RewardScorer.from_pretrained("out")(texts) == expected
    assert main(["export", "--model", "out", "--output_dir", "plain"]) == 0
    assert not Path("plain/adapter_config.json").exists()
    assert RewardScorer.from_pretrained("plain")(texts) == expected
    (resumed := trainer()).train("out/checkpoint-1")
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(whole.model))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("given", ["name", "live", "config"])
def test_a_new_head_reads_the_decoders_final_state(kind, given):
    source = {"name": base(kind), "live": stock(), "config": stock().config}[given]
    model = RewardModel.from_backbone(source).eval()
    decoder = next(each for each in model.modules() if "embed_tokens" in each._modules)
    torch.testing.assert_close(model(IDS), decoder(input_ids=IDS)[0][:, -1] @ model.score.weight[0])
    if given != "config":
        torch.testing.assert_close(decoder.embed_tokens.weight, stock().get_input_embeddings().weight)


def test_a_model_without_a_classifier_is_built_from_its_config_and_is_not_scored_untrained():
    args = tiny.arguments(RewardArguments)
    trainer = RewardTrainer(published.config("gemma4"), args, None, tiny.pairs(), None, tiny.tokenizer())
    assert trainer.train().training_loss > 0
    with pytest.raises(ValueError, match="no trained reward head"):
        RewardScorer.from_pretrained(base("gemma4"))


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma4", "llama4"])
@pytest.mark.parametrize("task", ["language", "reward"])
def test_a_save_of_the_trainable_parameters_reopens_or_is_refused(kind, task):
    if task == "language":
        model = AutoModelForCausalLMWithValueHead.from_pretrained(base(kind), num_layers_unfrozen=1)
        sft(model, save_only_trainable=True, **DECAYING).train()
        torch.testing.assert_close(model.forward_hydra(IDS).logits, logits(stock()))
    else:
        model = RewardModel.from_backbone(base(kind))
        model.get_input_embeddings().requires_grad_(False)
    if (kind, task) == ("llama4", "reward"):
        with pytest.raises(ValueError, match="only a part of base"):
            model.save_pretrained("top", only_trainable=True)
        return
    model.save_pretrained("top", only_trainable=True)
    torch.testing.assert_close(type(model).from_pretrained("top").state_dict(), model.state_dict())


def test_a_critic_and_a_reward_model_of_a_published_class_serve_ppo():
    assert commands.train("reward", model=base("gemma4"), output_dir="judge") == 0
    trainer = online.ppo("base", {"value_model": "judge", "reward_funcs": "judge"}, **DECAYING)
    (first, _) = online.gradients(trainer)
    assert any("critic" in name for name in first)
    assert not any(map(is_in_tower, first))


TARGETS = {
    "names": {"target_modules": ["q_proj", "up_proj"]},
    "all": {"target_modules": "all-linear", "exclude_modules": ["router"]},
    "pattern": {"target_modules": r".*layers\.1\.self_attn\.q_proj", "modules_to_save": ["lm_head", "norm"]},
}


@pytest.mark.parametrize(
    ("kind", "made_on", "targets"),
    cells(["qwen3_5", "qwen3_5_moe", "llama4"], ["published", "text-only"], TARGETS, one_in=3),
)
def test_an_adapter_of_either_class_goes_on_training_and_exports_in_the_published_one(kind, made_on, targets):
    folder = base(kind)
    model = stock() if made_on == "published" else transformers.AutoModelForCausalLM.from_pretrained(folder)
    adapted = peft.get_peft_model(model, tiny.lora(task_type="CAUSAL_LM", **TARGETS[targets]))
    adapted.save_pretrained("adapter")
    trainer = sft("adapter", **DECAYING)
    torch.testing.assert_close(logits(trainer.model), logits(adapted))
    assert RewardTrainer("adapter", tiny.arguments(), train_dataset=tiny.pairs(4)).train().training_loss > 0
    trainer.train()
    trainer.save_model()
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(stock(), "out")), logits(trainer.model))
    assert main(["export", "--model", "out", "--output_dir", "plain"]) == 0
    torch.testing.assert_close(logits(stock("plain")), logits(trainer.model), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("targets", [r"model\.layers\.1\.self_attn\.q_proj", ["model.layers.1.self_attn.q_proj"]])
def test_targets_that_were_written_for_the_text_only_class_still_select_their_layers(targets):
    trainer = sft(base("qwen3_5"), {"peft_config": {"target_modules": targets}})
    assert trainer.model.targeted_module_names == ["model.language_model.layers.1.self_attn.q_proj"]


def test_modules_to_save_leave_out_a_towers_layers_of_the_same_name():
    trainer = sft(base("qwen3_5"), {"peft_config": {"target_modules": ["q_proj"], "modules_to_save": ["norm"]}})
    copies = [name for name, _ in trainer.model.named_parameters() if "modules_to_save" in name]
    assert (len(copies), any(map(is_in_tower, copies))) == (2, False)


def test_an_adapter_that_was_on_a_tower_too_resumes_with_its_optimizer():
    def trainer(model, **options):
        return sft(model, options, save_strategy="steps", save_steps=1, **DECAYING)

    adapter = {"r": 2, "target_modules": ["q_proj"], "modules_to_save": ["norm", "post_layernorm"]}
    model = peft.get_peft_model(stock(base("gemma3")), peft.LoraConfig(task_type="CAUSAL_LM", **adapter))
    whole = trainer(model)
    stock_run = transformers.Trainer(model, whole.args, whole.data_collator, whole.train_dataset)
    stock_run.train()
    (resumed := trainer("base", peft_config=adapter)).train("out/checkpoint-1")
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(model), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "method"), [("qwen3_5", "sft"), ("gemma4", "sft"), ("llama4", "dpo"), ("gemma4", "reward")]
)
def test_an_adapter_keeps_embeddings_that_grew_for_a_template(kind, method):
    Path("new.jinja").write_text(tiny.CHATML.replace("<|end|>", "<|stop|>"))
    sizes = dict.fromkeys(
        ["vocab_size", *["vocab_size_per_layer_input"] * (kind == "gemma4")], size := len(tiny.tokenizer())
    )
    tiny.saved(published.model(kind, **sizes))
    options = {"peft_config": {"r": 2, "target_modules": ["q_proj"]}}
    (trainer := online.METHODS[method]("base", options, chat_template_path="new.jinja", **DECAYING)).train()
    trainer.save_model()
    reopened, ids = online.METHODS[method]("out").model.eval(), torch.tensor([[5, size, 7]])
    found, expected = (model(input_ids=ids) for model in (reopened, trainer.model.eval()))
    torch.testing.assert_close(getattr(found, "logits", found), getattr(expected, "logits", expected))


def test_a_learnt_prompt_trains_on_llama4():
    trainer = sft(base("llama4"), {"peft_config": peft.PromptTuningConfig(num_virtual_tokens=3)}, **DECAYING)
    trainer.train()
    trainer.save_model()
    torch.testing.assert_close(logits(sft("out").model), logits(trainer.model))


def test_a_folder_whose_tower_was_removed_opens_as_text_only():
    expected, file = logits(stock(base("qwen3_5"))), "base/model.safetensors"
    save_file({name: each for name, each in load_file(file).items() if not is_in_tower(name)}, file, {"format": "pt"})
    model = sft("base").model
    assert type(model) is transformers.Qwen3_5ForCausalLM
    torch.testing.assert_close(logits(model), expected)


def with_image(row):
    ids = [published.IMAGE] * 4 + row["input_ids"]
    return {"input_ids": ids, "labels": [-100] * 4 + row["labels"], "pixel_values": torch.randn(3, 8, 8)}


@pytest.mark.parametrize("adapter", [None, tiny.lora(target_modules=["q_proj"])], ids=["full", "lora"])
def test_a_tower_trains_on_rows_with_images(adapter):
    trainer = sft(base("gemma3"), {"train_dataset": list(map(with_image, tiny.tokenized())), "peft_config": adapter})
    first, *_ = online.gradients(trainer)
    assert any(is_in_tower(name) for name in first)


def test_an_image_that_comes_after_the_tower_was_frozen_is_said(notices):
    first, second = tiny.tokenized(2)
    sft(base("gemma3"), {"train_dataset": [first, with_image(second)]}, per_device_train_batch_size=1).train()
    assert sum("holds pixel_values" in notice and "will not train" in notice for notice in notices()) == 1


@pytest.mark.parametrize("how", ["arguments", "model", "critic"])
def test_shared_keys_and_values_refuse_reentrant_checkpointing(how):
    model, reentrant = stock(base("gemma4")), {"use_reentrant": True}
    if how == "arguments":
        trainer = online.dpo(model, gradient_checkpointing=True, gradient_checkpointing_kwargs=reentrant)
    elif how == "model":
        model.gradient_checkpointing_enable(reentrant)
        trainer = sft(model)
    else:
        (critic := RewardModel.from_backbone(model)).gradient_checkpointing_enable(reentrant)
        trainer = online.ppo(online.base(folder="llama"), {"value_model": critic})
    with pytest.raises(ValueError, match="use_reentrant=False"):
        trainer.train()


PROCESSOR = {"processor_class": "Gemma3Processor", "image_seq_length": 4}
IMAGE_SETTINGS = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 8, "width": 8}}
CHAT = [{"messages": [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "dog"}]}] * 4


def with_processor(kind, template_file="chat_template.json"):
    tiny.saved(online.stopping(published.model(kind)), text_tokenizer=tiny.tokenizer(chat_template=None))
    files = {"processor_config.json": PROCESSOR, "preprocessor_config.json": IMAGE_SETTINGS}
    files[template_file] = {**files.get(template_file, {}), "chat_template": tiny.CHATML}
    for name, content in files.items():
        Path("base", name).write_text(json.dumps(content))
    return "base"


def processor_settings(folder):
    images = json.loads(Path(folder, "preprocessor_config.json").read_text())
    return transformers.ProcessorMixin.get_processor_dict(folder)[0], images


@pytest.mark.parametrize("template_file", ["chat_template.json", "processor_config.json"])
@pytest.mark.parametrize("given", ["name", "live"])
def test_the_processors_template_is_used_and_the_processor_is_saved(template_file, given):
    folder = with_processor("mistral3", template_file)
    trainer = sft(folder if given == "name" else stock(), {"train_dataset": CHAT}, save_strategy="epoch", max_steps=1)
    text = trainer.processing_class.decode(trainer.train_dataset[0]["input_ids"])
    assert text.startswith("<|start|>user\ncat<|end|>\n<|start|>assistant\ndog<|end|>")
    trainer.train()
    assert processor_settings("out/checkpoint-1") == processor_settings("base")


def test_a_template_that_replaces_the_processors_is_the_one_that_it_is_saved_with():
    Path("new.jinja").write_text(template := tiny.CHATML.replace("\n", ": "))
    sft(with_processor("gemma3"), {"train_dataset": CHAT}, chat_template_path="new.jinja").save_model()
    assert processor_settings("out") == (PROCESSOR | {"chat_template": template}, IMAGE_SETTINGS)


def test_a_live_processors_template_is_used_and_saved():
    extractor, tokenizer = transformers.WhisperFeatureExtractor(), tiny.tokenizer(chat_template=None)
    processor = transformers.Qwen2AudioProcessor(extractor, tokenizer, chat_template=tiny.CHATML)
    trainer = sft(base("gemma3"), {"train_dataset": CHAT, "processing_class": processor})
    assert tokenizer.decode(trainer.train_dataset[0]["input_ids"]).startswith("<|start|>user\ncat<|end|>")
    trainer.save_model()
    assert transformers.AutoProcessor.from_pretrained("out").chat_template == tiny.CHATML


@pytest.mark.parametrize(("kind", "flags"), cells(KINDS, [["--lora_rank", "2"], []], one_in=2))
def test_the_commands_check_train_predict_and_export(kind, flags, monkeypatch):
    monkeypatch.setattr("hf_rlhf_trainers.cli.train.can_plot", lambda quiet: False)
    data = commands.jsonl(CHAT)
    assert main(["check", "--task", "sft", "--model", with_processor(kind), "--data", data]) == 0
    assert commands.train("sft", *flags, rows=CHAT) == 0
    predict = ["predict", "--model", "out", "--data", data, "--output_dir", "answers", "--max_new_tokens", "2"]
    assert main([*predict, "--use_cpu"]) == 0
    assert main(["export", "--model", "out", "--output_dir", "plain"]) == 0
    assert processor_settings("plain") == processor_settings("out") == processor_settings("base")
    exec(re.search(r"```python\n(.*?)```", Path("out/README.md").read_text(), re.DOTALL)[1], card := {})
    torch.testing.assert_close(logits(card["model"]), logits(stock("plain")), rtol=1e-3, atol=1e-4)
    assert not torch.allclose(logits(card["model"]), logits(stock()), atol=1e-3)
