"""Changing the import changes no number."""

import dataclasses
import inspect
import random
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
from peft import PromptTuningConfig, get_peft_model
from torch.nn.functional import cross_entropy
from transformers import DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer

from hf_rlhf_trainers import SFTArguments, SFTTrainer

from .. import tiny


def script(trainer_class, kind="llama", settings=None, arguments_class=transformers.TrainingArguments, extra=None):
    """An ordinary Trainer script. `extra` builds its unusual constructor arguments from the model."""
    model, rows = tiny.language_model(kind), tiny.tokenized(10, encoder_decoder=kind in ("t5", "bart"))
    options = {"model": model, "data_collator": DataCollatorForSeq2Seq(tiny.tokenizer(), model)}
    options |= {"train_dataset": datasets.Dataset.from_list(rows), "eval_dataset": rows[:7]}
    options |= extra(model) if extra else {}
    trainer = trainer_class(args=tiny.arguments(arguments_class, eval_strategy="epoch", **(settings or {})), **options)
    trainer.train()
    return trainer


def assert_same_numbers(ours, stock, *more):
    for name in ("loss", "grad_norm", "eval_loss", *more):
        assert tiny.logged(stock, name)
        assert tiny.logged(ours, name) == pytest.approx(tiny.logged(stock, name), rel=2e-5), name


def test_it_is_a_seq2seq_trainer_with_the_stock_arguments_in_the_stock_order():
    stock = list(inspect.signature(Seq2SeqTrainer).parameters)
    assert issubclass(SFTTrainer, Seq2SeqTrainer)
    assert list(inspect.signature(SFTTrainer).parameters)[: len(stock)] == stock
    assert set(inspect.signature(Trainer).parameters) <= set(inspect.signature(SFTTrainer).parameters)


@pytest.mark.parametrize("kind", [*tiny.PACKABLE, *tiny.STRATEGIES, "t5", "bart"])
@pytest.mark.parametrize("settings", [{}, {"label_smoothing_factor": 0.1}])
def test_a_trainer_script(kind, settings):
    ours = script(SFTTrainer, kind, settings)
    assert_same_numbers(ours, script(Trainer, kind, settings))
    assert ours.compute_path.fast == (kind not in ("t5", "bart"))


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_seq2seq_trainer_script(kind):
    assert_same_numbers(*(script(each, kind, {}, Seq2SeqTrainingArguments) for each in (SFTTrainer, Seq2SeqTrainer)))


def squared_loss(outputs, labels, num_items_in_batch):
    logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return cross_entropy(logits, targets, reduction="none").square().sum() / num_items_in_batch


def unlabelled(_model):
    rows = [{"input_ids": row["input_ids"]} for row in tiny.tokenized(10)]
    return {"train_dataset": rows, "eval_dataset": rows}


def language_modeling(model, **options):
    collator = transformers.DataCollatorForLanguageModeling(tiny.tokenizer(**options), mlm=False)
    return {**unlabelled(model), "data_collator": collator}


def labelled_padding(_model):
    ids = tiny.padded([row["input_ids"] for row in tiny.tokenized(10)])
    rows = [{"input_ids": row, "attention_mask": mask, "labels": row} for row, mask in zip(*ids.values(), strict=True)]
    return {"train_dataset": rows, "eval_dataset": rows, "data_collator": None}


def tokenizing_collator(_model):
    def collate(features):
        batch = tiny.tokenizer()([row["text"] for row in features], padding=True, return_tensors="pt")
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    rows = [{"text": row["prompt"]} for row in tiny.pairs(10)]
    return {"train_dataset": rows, "eval_dataset": rows, "data_collator": collate}


class RandomWindows(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        start = 5 + random.randrange(50) + np.random.randint(50) + int(torch.randint(50, ()))
        return {"input_ids": list(range(start, start + 9)), "labels": list(range(start, start + 9))}


SCRIPTS = {
    "random rows": (True, {}, lambda _: {"train_dataset": RandomWindows()}),
    "leftover columns": (
        True,
        {},
        lambda _: {"train_dataset": [{**row, "source_text": "a"} for row in tiny.tokenized()]},
    ),
    "compute_loss_func": (False, {"gradient_accumulation_steps": 2}, lambda _: {"compute_loss_func": squared_loss}),
    "accumulation": (True, {"gradient_accumulation_steps": 2}, None),
    "checkpointing": (True, {"gradient_checkpointing": True}, None),
    "group by length": (True, {"train_sampling_strategy": "group_by_length"}, None),
    "optimizers": (True, {}, lambda model: {"optimizers": (torch.optim.SGD(model.parameters(), lr=0.1), None)}),
    "optimizer class": (True, {}, lambda _: {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.1})}),
    "model_init": (True, {}, lambda _: {"model": None, "model_init": lambda: tiny.language_model("qwen3")}),
    "lora": (True, {}, lambda model: {"model": get_peft_model(model, tiny.lora(task_type="CAUSAL_LM"))}),
    "prompt tuning": (
        False,
        {},
        lambda model: (
            language_modeling(model)
            | {"model": get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))}
        ),
    ),
    "every token labelled": (True, {}, language_modeling),
    "labels after left padding": (False, {}, lambda model: language_modeling(model, padding_side="left")),
    "labelled padding": (False, {}, labelled_padding),
    "sized stream": (
        False,
        {},
        lambda model: (
            labelled_padding(model) | {"train_dataset": tiny.SizedStream(labelled_padding(model)["train_dataset"])}
        ),
    ),
    "flattening": (
        False,
        {},
        lambda model: unlabelled(model) | {"data_collator": transformers.DataCollatorWithFlattening()},
    ),
    "collator tokenises": (True, {"remove_unused_columns": False}, tokenizing_collator),
}


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_scripts_with_their_own_parts(name, kind, notices):
    fast, settings, extra = SCRIPTS[name]
    ours = script(SFTTrainer, kind, settings, extra=extra)
    assert_same_numbers(ours, script(Trainer, kind, settings, extra=extra))
    assert (ours.compute_path.fast, len(notices())) == (fast, 0 if fast else 1)


def test_mixed_precision_is_close_to_the_stock_one():
    ours, stock = (script(each, settings={"bf16": True}) for each in (SFTTrainer, Trainer))
    assert tiny.logged(ours) == pytest.approx(tiny.logged(stock), rel=2e-3)
    assert tiny.logged(ours, "grad_norm") == pytest.approx(tiny.logged(stock, "grad_norm"), rel=2e-2)
    assert ours.compute_path.fast


@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.parametrize(
    "preprocess", [None, lambda logits, labels: (logits[0] if isinstance(logits, tuple) else logits).amax(-1)]
)
def test_compute_metrics_gets_the_logits_it_expects(kind, preprocess):
    seen = []

    def extra(_model):
        return {"compute_metrics": lambda each: seen.append(each) or {}, "preprocess_logits_for_metrics": preprocess}

    for each in (SFTTrainer, Trainer):
        script(each, kind, extra=extra)
    torch.testing.assert_close(seen[0].predictions, seen[1].predictions, atol=1e-3, rtol=1e-3)
    np.testing.assert_array_equal(seen[0].label_ids, seen[1].label_ids)


def test_callbacks_see_the_stock_events():
    class Events(transformers.TrainerCallback):
        def __init__(self):
            self.names = []

        def __getattribute__(self, name):
            return (
                (lambda *_, **__: self.names.append(name)) if name.startswith("on_") else super().__getattribute__(name)
            )

    ours, stock = Events(), Events()
    script(SFTTrainer, extra=lambda _: {"callbacks": [ours]})
    script(Trainer, extra=lambda _: {"callbacks": [stock]})
    assert ours.names == stock.names
    assert "on_evaluate" in ours.names


def test_auto_find_batch_size_recovers_on_the_fast_path():
    def limit_memory(model):
        def check(module, inputs, output):
            if module.training and output.shape[:2].numel() > 60:
                raise RuntimeError("CUDA out of memory.")

        model.model.norm.register_forward_hook(check)
        return {}

    settings = {"auto_find_batch_size": True, "per_device_train_batch_size": 8, "neftune_noise_alpha": 1.0}
    trainer = script(SFTTrainer, settings=settings, extra=limit_memory)
    assert trainer.state.train_batch_size < 8
    assert trainer.state.epoch == 1
    assert trainer.compute_path.fast
    assert trainer.model.config._attn_implementation == "sdpa"


def test_a_subclass_with_its_own_compute_loss():
    def doubled(parent):
        class Doubled(parent):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
                loss = loss + outputs.logits.square().mean()
                return (loss, outputs) if return_outputs else loss

        return Doubled

    assert_same_numbers(script(doubled(SFTTrainer)), script(doubled(Trainer)))


@dataclasses.dataclass
class OwnArguments(transformers.TrainingArguments):
    max_length: int = 0
    data_dir: Path = Path("data")


@pytest.mark.parametrize("max_length", [4, -1])
def test_a_scripts_own_arguments_object_stays_its_own(max_length):
    settings = {"save_strategy": "epoch", "max_length": max_length}
    ours, stock = (script(each, "llama", settings, OwnArguments) for each in (SFTTrainer, Trainer))
    assert type(ours.args) is OwnArguments
    assert_same_numbers(ours, stock)


def test_a_model_that_is_no_language_model_trains_as_before():
    def classifier(_model):
        rows = [{"input_ids": row["input_ids"], "label": index % 2} for index, row in enumerate(tiny.tokenized(8))]
        parts = {"model": tiny.reward_model("bert", num_labels=2), "processing_class": tiny.tokenizer()}
        return {**parts, "train_dataset": rows, "eval_dataset": rows, "data_collator": None}

    assert_same_numbers(script(SFTTrainer, extra=classifier), script(Trainer, extra=classifier))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom", "t5", "bart"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_accumulation_equals_one_batch_with_a_short_last_window(kind, smoothing):
    rows = tiny.tokenized(11, encoder_decoder=kind in ("t5", "bart"))
    for row in rows[2:4]:
        row["labels"] = [-100] * len(row["labels"])  # One whole batch of the accumulated run has no label.

    def run(batch_size, accumulation):
        recorder = tiny.GradientRecorder()
        settings = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
        settings |= {"train_sampling_strategy": "sequential", "label_smoothing_factor": smoothing}
        args = tiny.arguments(max_grad_norm=0, optim="sgd", **settings)
        trainer = SFTTrainer(tiny.language_model(kind), args, train_dataset=rows, callbacks=[recorder])
        trainer.train()
        return recorder.steps, tiny.logged(trainer)

    (whole, whole_losses), (parts, part_losses) = run(8, 1), run(2, 4)
    assert len(whole) == 2
    assert max(map(tiny.relative_error, parts, whole)) < 1e-5
    assert part_losses == pytest.approx(whole_losses)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_raw_rows_and_a_model_name_train_like_tokenised_rows(kind):
    name, raw = tiny.saved(tiny.language_model(kind)), tiny.completions(10)
    expected = tiny.logged(script(Trainer, kind))
    for rows in (raw, datasets.Dataset.from_list(raw)):
        trainer = SFTTrainer(name, tiny.arguments(), train_dataset=rows)
        trainer.train()
        assert tiny.logged(trainer) == pytest.approx(expected, rel=2e-5)


def test_a_raw_stream_and_a_loaded_models_own_tokenizer():
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.saved(tiny.language_model()))
    stream = datasets.Dataset.from_list(tiny.completions(10)).to_iterable_dataset()
    trainer = SFTTrainer(model, tiny.arguments(max_steps=3), train_dataset=stream)
    trainer.train()
    expected = tiny.logged(script(Trainer, settings={"train_sampling_strategy": "sequential"}))
    assert tiny.logged(trainer) == pytest.approx(expected, rel=2e-5)


def test_tokenised_rows_are_cut_only_on_request(notices):
    rows = [{"input_ids": [5] * 130 + [6, 7], "labels": [-100] * 130 + [6, 7]}]
    assert SFTTrainer(tiny.language_model(), tiny.arguments(), train_dataset=rows).train_dataset is rows
    trainer = SFTTrainer(tiny.language_model(), tiny.arguments(SFTArguments, max_length=4), train_dataset=rows)
    assert trainer.train_dataset == [{"input_ids": [5, 5, 6, 7], "labels": [-100, -100, 6, 7]}]
    assert "1 of 1 rows cut" in notices()[0]


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_only_the_token_ids_in_use_are_validated(kind):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"<extra{index}>" for index in range(200)])
    tokenizer.add_special_tokens({"pad_token": "<new pad>"})

    def train(rows):
        return SFTTrainer(tiny.language_model(kind), tiny.arguments(), None, rows, None, tokenizer).train()

    assert train(tiny.completions()).training_loss > 0
    with pytest.raises(ValueError, match=r"token id 450.*resize_token_embeddings"):
        train([{"input_ids": [5, 450]}])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"train_dataset": [{"question": "a"}]}, r"row 0: found the columns \['question'\]"),
        (lambda: {"optimizers": (torch.optim.SGD([torch.ones(1)]), None), "peft_config": tiny.lora()}, "cannot hold"),
        (lambda: {"model": tiny.saved(tiny.reward_model("bert"))}, "is an encoder"),
        (lambda: {"train_dataset": tiny.pairs()}, "fine-tuning takes one"),
        (
            lambda: {"train_dataset": datasets.DatasetDict(train=datasets.Dataset.from_list(tiny.completions()))},
            "splits",
        ),
        (lambda: {"model": tiny.language_model("t5"), "train_dataset": [{"text": "a"}]}, "needs a prompt"),
        (lambda: {"args": tiny.arguments(neftune_noise_alpha=5), "neftune_noise_alpha": 10}, "must be the same"),
        (lambda: {"args": tiny.arguments(SFTArguments, max_length=1)}, "2 or more"),
        (lambda: {**language_modeling(None), "train_dataset": tiny.completions()}, "overwrite the labels"),
        (
            lambda: (
                tokenizing_collator(None)
                | {"args": tiny.arguments(SFTArguments, max_length=8, remove_unused_columns=False)}
            ),
            "max_length cannot be applied",
        ),
    ],
)
def test_what_cannot_be_honoured_raises(options, message):
    usual = {"model": tiny.language_model(), "args": tiny.arguments(), "processing_class": tiny.tokenizer()}
    with pytest.raises(ValueError, match=message):
        SFTTrainer(**{**usual, **options()})


@pytest.mark.parametrize("kind", ["llama", "bloom", "t5"])
def test_a_batch_without_labels_does_not_lower_the_evaluation_loss(kind):
    rows = tiny.tokenized(4, encoder_decoder=kind == "t5")
    blank = [{**row, "labels": [-100] * len(row["labels"])} for row in rows]
    trainer = SFTTrainer(tiny.language_model(kind), tiny.arguments())
    assert trainer.evaluate(rows + blank)["eval_loss"] == pytest.approx(trainer.evaluate(rows)["eval_loss"])


def test_an_evaluation_without_any_answer_says_so(notices):
    trainer = SFTTrainer(tiny.language_model(), tiny.arguments(), processing_class=tiny.tokenizer())
    assert "eval_loss" not in trainer.evaluate([{"prompt": " the cat", "reply": " sat"}])
    assert "no loss to report" in notices()[-1]


def test_a_completion_mask_gives_the_labels():
    rows = tiny.tokenized()
    masked = [
        {"input_ids": row["input_ids"], "completion_mask": [int(x != -100) for x in row["labels"]]} for row in rows
    ]
    trainer = SFTTrainer(tiny.language_model(), tiny.arguments())
    assert trainer.evaluate(datasets.Dataset.from_list(masked))["eval_loss"] == trainer.evaluate(rows)["eval_loss"]


def test_masks_of_several_dimensions_reach_the_model():
    def windows(_model):
        mask = torch.ones(1, 9, 9).tril().triu(-2).bool()
        rows = [{**RandomWindows()[0], "attention_mask": mask} for _ in range(4)]
        return {"train_dataset": rows, "eval_dataset": rows, "data_collator": None}

    parts = windows(None)
    assert_same_numbers(*(script(each, extra=lambda _: parts) for each in (SFTTrainer, Trainer)))


def test_an_encoder_and_a_decoder_with_different_vocabularies():
    def bert_to_gpt2(_model):
        halves = tiny.config("bert", vocab_size=20), tiny.config("gpt2")
        config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*halves)
        config.decoder_start_token_id, config.pad_token_id = tiny.BOS, tiny.PAD
        rows = [{"input_ids": [5, 6, 7], "attention_mask": [1, 1, 1], "labels": [300, 301]}] * 4
        model = transformers.EncoderDecoderModel(config)
        return {"model": model, "train_dataset": rows, "eval_dataset": rows, "data_collator": None}

    assert_same_numbers(*(script(each, extra=bert_to_gpt2) for each in (SFTTrainer, Trainer)))


def test_datasets_that_need_no_work_stay_the_users_own():
    sets = datasets.DatasetDict(dev=datasets.Dataset.from_list(tiny.tokenized()))
    assert SFTTrainer(tiny.language_model(), tiny.arguments(), eval_dataset=sets).eval_dataset is sets
    assert SFTTrainer(tiny.language_model(), tiny.arguments(), eval_dataset=[]).eval_dataset == []
