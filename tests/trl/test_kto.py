"""The same KTO script under TRL and through the door."""

from functools import partial

import numpy as np
import pytest
import trl
from datasets import Dataset
from trl.trainer.kto_trainer import DataCollatorForUnpairedPreference

from hf_rlhf_trainers import DataError
from hf_rlhf_trainers import trl as door

from .. import tiny
from ..distributed import backends
from ..trainers.test_kto import far_reference, feedback
from . import parity
from .test_dpo import saved_model

FEEDBACK, PAIRS = feedback(10, " the cat sat" * 3), tiny.pairs(5)
ROWS = {
    "plain": (FEEDBACK, {}),
    "chat": ([parity.chat(row) for row in FEEDBACK], {}),
    "over-long": (feedback(16), {"max_length": 9}),
    "pairs": (PAIRS, {}),
    "whole texts": ([{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in PAIRS], {}),
    "whole chats": (
        [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in map(parity.chat, PAIRS)],
        {},
    ),
}
OPTIONS = {
    "weighted": {"beta": 0.3, "desirable_weight": 0.5, "undesirable_weight": 2.0, "logging_steps": 2},
    "apo": {"loss_type": "apo_zero_unpaired", "per_device_train_batch_size": 1, "train_sampling_strategy": "random"},
    "accumulated": {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "pad_to_multiple_of": 8},
    "precomputed": {"precompute_ref_log_probs": True, "precompute_ref_batch_size": 3},
    "synced": {"sync_ref_model": True, "ref_model_sync_steps": 1, "gradient_checkpointing": True},
}
same_run, build = partial(parity.assert_same_run, "KTO"), partial(parity.trainer, door, "KTO")


def with_reference(**extras):
    return lambda: {"ref_model": far_reference(), "eval_dataset": Dataset.from_list(FEEDBACK[:7]), **extras}


@pytest.mark.parametrize(("rows", "kind", "has_adapter"), parity.grid(ROWS))
def test_a_script_gets_trls_weights_and_logs(rows, kind, has_adapter):
    rows, options = ROWS[rows]
    extras = parity.with_lora(target_modules=["q_proj", "v_proj"]) if has_adapter else dict
    theirs, ours = same_run(rows, saved_model(kind), extras, **options)
    assert ours.train_dataset.column_names == theirs.train_dataset.column_names
    assert (ours.compute_path.fast, ours.ref_model is None) == (True, theirs.ref_model is None)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options_and_evaluation_mean_what_they_mean_in_trl(options):
    theirs, _ = same_run(
        FEEDBACK, tiny.language_model, with_reference(), eval_strategy="steps", eval_steps=2, **options
    )
    assert (max(tiny.logged(theirs, "kl")) > 0) == ("loss_type" not in options)


def test_experts_are_balanced_on_the_real_rows_alone_in_evaluation_too():
    extras = partial(dict, eval_dataset=Dataset.from_list(FEEDBACK[:3]))
    same_run(FEEDBACK, saved_model("mixtral"), extras, eval_strategy="steps", eval_steps=2, router_aux_loss_coef=0.5)


def test_a_stream_and_trls_own_collator_work():
    stream = Dataset.from_list(PAIRS).to_iterable_dataset()
    same_run(stream, tiny.language_model, with_reference(data_collator=DataCollatorForUnpairedPreference(tiny.PAD, 16)))


def test_compute_metrics_gets_what_it_gets_in_trl():
    seen = []
    extras = with_reference(compute_metrics=lambda given: seen.append([*given]) or {})
    for library in (trl, door):
        parity.trainer(library, "KTO", FEEDBACK, extras=extras).evaluate()
    for expected, found in zip(*seen, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_tokenised_rows_and_a_pairs_stray_label_train_as_the_plain_rows_do():
    plain = build(PAIRS)
    rows = plain.prepare_dataset(Dataset.from_list(PAIRS), "eval").select_columns(
        ["prompt_ids", "completion_ids", "label"]
    )
    for other in (build(rows), build([{**row, "label": True} for row in PAIRS])):
        for column in ("prompt_ids", "completion_ids", "KL_completion_ids", "label"):
            assert list(other.train_dataset[column]) == list(plain.train_dataset[column])


@pytest.mark.parametrize(("weight", "advice"), [(1.0, ["from 0.43 to 0.57"]), (0.5, [])])
def test_uneven_labels_get_advice_on_the_weights(weight, advice, notices):
    build(FEEDBACK, desirable_weight=weight)  # 7 of the 10 are desirable.
    assert all(part in notice for part, notice in zip(advice, notices(), strict=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_sampling_strategy": "random"}, "train_sampling_strategy='sequential'"),
        ({"per_device_train_batch_size": 1}, "batch size must be > 1"),
        ({"sync_ref_model": True, "precompute_ref_log_probs": True}, "precompute_ref_log_probs"),
    ],
)
def test_what_trl_refuses_is_refused_before_the_model_loads(options, message):
    with pytest.raises(ValueError, match=message):
        parity.trainer(trl, "KTO", FEEDBACK, extras=with_reference(), **options)
    with pytest.raises(ValueError, match=message):
        build(FEEDBACK, lambda: "no-such-model", **options)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "completion": "b"}, "needs `prompt`, `completion` and `label`"),
        ({**FEEDBACK[0], "label": 2}, "holds 2"),
    ],
)
def test_a_bad_row_is_refused(row, message):
    with pytest.raises(DataError, match=message):
        build([row] * 2)


def run_on_ranks(_backend):
    rows = [{**row, "label": number % 4 < 2} for number, row in enumerate(feedback(16, " the cat sat" * 3))]
    same_run(rows, tiny.language_model, with_reference(), per_device_train_batch_size=2, max_steps=3)


@pytest.mark.launch
@pytest.mark.exhaustive
def test_two_processes_get_trls_weights_and_logs():
    backends.on_ranks("ddp", [run_on_ranks])
