"""The same DPO script under TRL and through the door."""

import json
import re
from functools import partial

import pytest
import torch
import trl
from datasets import Dataset, DatasetDict
from peft import get_peft_model
from transformers import AutoModelForCausalLM
from trl.trainer.dpo_trainer import DataCollatorForPreference

from hf_rlhf_trainers import DataError
from hf_rlhf_trainers import trl as door

from .. import tiny
from . import parity
from .parity import rarely

PAIRS = tiny.pairs(8)
IDS = ["prompt_ids", "chosen_ids", "rejected_ids"]
ROWS = {
    "plain": (PAIRS, {}),
    "chat": ([parity.chat(row) for row in PAIRS], {}),
    "over-long": (PAIRS, {"max_length": 8}),
    "keep-end": (PAIRS, {"max_length": 4, "truncation_mode": "keep_end", "loss_type": ["ipo", "sft"], "beta": 2.0}),
}
SMOOTHED = {"label_smoothing": 0.2}
LOSSES = re.findall(r"`'(\w+)'`", trl.DPOConfig.__dataclass_fields__["loss_type"].metadata["help"])
OPTIONS = {
    "all": {"loss_type": LOSSES, "loss_weights": [1 / (3 + n) ** 2 for n in range(len(LOSSES))], **SMOOTHED},
    "weighted": {"loss_type": ["sigmoid", "sft"], "use_weighting": True, "ld_alpha": 0.3},
    "accumulated": {"loss_type": ["aot", "sft"], "per_device_train_batch_size": 3, "gradient_accumulation_steps": 2},
    "precomputed": {"precompute_ref_log_probs": True, "ld_alpha": 0.0},
    "synced": {"sync_ref_model": True, "ref_model_sync_steps": 1},
    "js": {
        "loss_type": ["hinge", "sigmoid_norm", "udpo", "exo_pair"],
        "f_divergence_type": "js_divergence",
        **SMOOTHED,
    },
    "alpha": {"loss_type": ["robust", "ipo"], "f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 0.8},
    "forward": {"loss_type": ["sigmoid", "discopop"], "f_divergence_type": "forward_kl", "discopop_tau": 0.4},
}
same_run, build = partial(parity.assert_same_run, "DPO"), partial(parity.trainer, door, "DPO")


def saved_model(kind="llama", **config):
    """TRL loads its reference from the model's folder."""
    folder = tiny.saved(tiny.language_model(kind, **config))
    return lambda: AutoModelForCausalLM.from_pretrained(folder)


def with_reference(**extras):
    """One that differs from the model, so that no log-ratio is 0."""
    reference = partial(tiny.language_model, initializer_range=0.11)
    return lambda: {"ref_model": reference(), "eval_dataset": Dataset.from_list(PAIRS[:5]), **extras}


@pytest.mark.parametrize(("rows", "kind", "has_adapter"), parity.grid(ROWS))
def test_a_script_gets_trls_weights_and_logs(rows, kind, has_adapter):
    rows, options = ROWS[rows]
    extras = parity.with_lora(target_modules=["q_proj", "v_proj"]) if has_adapter else dict
    # Without an adapter the first log-ratios are 0 but for rounding, which then decides which side is ahead.
    unlike = () if has_adapter else ["rewards/accuracies"]
    theirs, ours = same_run(rows, saved_model(kind), extras, unlike=unlike, **options)
    assert ours.train_dataset.column_names == theirs.train_dataset.column_names
    assert (ours.compute_path.fast, ours.ref_model is None) == (True, theirs.ref_model is None)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_an_option_means_what_it_means_in_trl(options):
    theirs, ours = same_run(PAIRS, extras=with_reference(), eval_strategy="steps", eval_steps=2, **options)
    torch.testing.assert_close(tiny.weights(ours.ref_model), tiny.weights(theirs.ref_model))
    unseen = Dataset.from_list(tiny.pairs(3, seed=5))
    parity.assert_same_logs(ours.evaluate(unseen), theirs.evaluate(unseen))


@pytest.mark.parametrize("name", [name if name == "sft" else rarely(name) for name in LOSSES])
def test_each_loss_alone_is_trls(name):
    same_run(PAIRS, extras=with_reference(), loss_type=name, beta=0.5, learning_rate=0.01, **SMOOTHED)


def test_an_option_that_trl_passes_over_gets_a_warning(notices):
    build(PAIRS, loss_type="robust", **SMOOTHED)
    assert notices() == []
    build(PAIRS, discopop_tau=1.0, **SMOOTHED)
    assert [notice.split()[0] for notice in notices()] == ["label_smoothing", "discopop_tau"]


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}
TEMPLATE = "{{ tools | tojson if tools else '' }}{{ mood | default('') }}" + tiny.CHATML
UNUSUAL = {
    "text": [
        {"prompt": "the cat ", "chosen": "sat</s>", "rejected": "ran", "margin": 3.0},
        {"prompt": "the ca", "chosen": "t sat", "rejected": "", "margin": 1.0},
        {"prompt": "", "chosen": "a dog", "rejected": "the dog", "margin": 0.0},
    ],
    "implicit text": [
        {"chosen": "the cat sat", "rejected": "the cat ran"},
        {"chosen": "the cat today", "rejected": "the cat tree"},
        {"chosen": "the cat", "rejected": "the cat sat"},
        {"chosen": "the cat ", "rejected": "the cat "},
        {"chosen": "a cat", "rejected": "the cat"},
    ],
    "implicit chat": [
        {"chosen": turns("a", "b", "c", "d", "e", "f"), "rejected": turns("a", "b", "c", "g")},
        {"chosen": turns("a", "b"), "rejected": turns("a", "b")},
    ],
    "tools": [
        parity.chat(PAIRS[0]) | {"tools": json.dumps([TOOL]), "chat_template_kwargs": {"mood": "good"}},
        parity.chat(PAIRS[1]) | {"tools": "[]", "chat_template_kwargs": {"mood": "bad"}},
    ],
}


@pytest.mark.parametrize("frame", [None, "<s> $A"])
@pytest.mark.parametrize("rows", UNUSUAL.values(), ids=UNUSUAL)
def test_unusual_rows_give_trls_batch(rows, frame):
    extras = with_reference(processing_class=tiny.tokenizer(frame, chat_template=TEMPLATE))
    options = {"per_device_eval_batch_size": 8, "pad_to_multiple_of": 8}
    trainers = [parity.trainer(library, "DPO", rows, extras=extras, **options) for library in (trl, door)]
    theirs, ours = (next(iter(each.get_eval_dataloader(each.train_dataset))) for each in trainers)
    torch.testing.assert_close(ours, theirs)


def test_texts_that_differ_from_their_first_letter_stay_whole_even_if_one_ends_with_a_space():
    (row,) = build([{"chosen": "a cat ", "rejected": "the dog"}]).train_dataset
    assert [tiny.tokenizer().decode(row[name]) for name in IDS] == ["", "a cat </s>", "the dog</s>"]


def test_rows_of_token_ids_train_as_their_text_does_in_trl():
    theirs = parity.trainer(trl, "DPO", PAIRS, extras=with_reference())
    ours = build(theirs.train_dataset.select_columns(IDS), extras=with_reference())
    assert ours.train().training_loss == pytest.approx(theirs.train().training_loss, abs=1e-5)
    torch.testing.assert_close(tiny.weights(ours.model), tiny.weights(theirs.model))


def test_a_stream_trls_collator_named_sets_and_compute_metrics_work():
    def metrics(evaluated):
        return {"logit": evaluated.predictions[:, 0].mean(), "ids": evaluated.label_ids.sum()}

    sets = DatasetDict(first=Dataset.from_list(PAIRS[:4]), second=Dataset.from_list(PAIRS[4:]))
    collator = DataCollatorForPreference(tiny.PAD, max_length=9)
    extras = with_reference(eval_dataset=sets, data_collator=collator, compute_metrics=metrics)
    same_run(Dataset.from_list(PAIRS).to_iterable_dataset(), extras=extras, eval_strategy="steps", eval_steps=2)


def test_an_adapter_that_goes_on_training_is_its_own_reference():
    def model():
        return get_peft_model(tiny.language_model(), tiny.lora())

    # At the usual rate the second step amplifies rounding so much that TRL differs from itself by the tolerance.
    same_run(PAIRS, model, unlike=["rewards/accuracies"], learning_rate=0.01)


def test_a_resumed_run_with_a_synced_reference_equals_an_uninterrupted_one():
    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, **OPTIONS["synced"]}
    whole, resumed = (build(PAIRS, extras=with_reference(), **options) for _ in range(2))
    whole.train()
    resumed.train(resume_from_checkpoint="out/checkpoint-2")
    for name in ("model", "ref_model"):
        torch.testing.assert_close(*(tiny.weights(getattr(each, name)) for each in (resumed, whole)), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("extras", "options", "message"),
    [
        ({}, {"loss_type": "simpo"}, "loss_type takes one or several of"),
        ({}, {"loss_type": "exo_pair"}, "greater than 0.0"),
        ({}, {"loss_type": "udpo", "label_smoothing": 0.5}, "below 0.5"),
        ({}, {"loss_type": "aot", "use_weighting": True}, "breaks up the pairs"),
        ({}, {"loss_type": "bco_pair", "f_divergence_type": "forward_kl"}, "only supported for"),
        ({}, {"truncation_mode": "middle"}, "keep_start or keep_end"),
        ({}, {"sync_ref_model": True, "precompute_ref_log_probs": True}, "precompute_ref_log_probs"),
        ({"peft_config": tiny.lora()}, {"sync_ref_model": True}, "does not work with an adapter"),
    ],
)
def test_what_trl_refuses_is_refused_before_a_model_loads(extras, options, message):
    with pytest.raises(ValueError, match=message):
        build(PAIRS, lambda: "no-such-model", lambda: extras, **options)


def test_rows_with_images_and_a_stream_to_precompute_are_refused_before_a_model_loads():
    with pytest.raises(ValueError, match="not supported with IterableDataset"):
        build(Dataset.from_list(PAIRS).to_iterable_dataset(), lambda: "no-such-model", precompute_ref_log_probs=True)
    with pytest.raises(ValueError, match="has images"):
        build([{**PAIRS[0], "images": ["cat.png"]}], lambda: "no-such-model")


def test_a_reference_that_trl_refuses_is_refused():
    model = tiny.language_model()
    for reference, message in (
        (model, "the same object"),
        (get_peft_model(tiny.language_model(), tiny.lora()), "Peft"),
    ):
        with pytest.raises(ValueError, match=message):
            door.DPOTrainer(model, reference, train_dataset=Dataset.from_list(PAIRS))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "completion": "b"}, "needs `chosen` and `rejected`"),
        ({"chosen": turns("a", "b"), "rejected": turns("c", "d")}, "differ from their first message on"),
        ({"chosen": "", "rejected": "a"}, "nothing in `chosen`"),
        ({"prompt": "a", "chosen": turns("a", "b"), "rejected": turns("a", "c")}, "both be text or both be messages"),
    ],
)
def test_a_bad_row_gets_an_error_that_names_the_cause(row, message):
    with pytest.raises(DataError, match=message):
        build([row])
