from functools import partial

import pytest
from datasets import Dataset

import hf_rlhf_trainers as ours
from hf_rlhf_trainers import trl as door

from .. import tiny
from . import parity

PAIRS = tiny.pairs(11)
CHATS = list(map(parity.chat, PAIRS))
IMPLICIT = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in PAIRS]
TOKENISED = [{f"{side}_ids": tiny.tokenizer().encode(text) for side, text in row.items()} for row in IMPLICIT]
EXPERTS = partial(tiny.reward_model, "mixtral")
DROPOUT = partial(tiny.reward_model, "gpt2", resid_pdrop=0.5)

CASES = {
    "plain": (PAIRS, {"gradient_accumulation_steps": 3, "center_rewards_coefficient": 0.1}),
    "chat": (CHATS, {"extras": parity.with_lora(task_type="SEQ_CLS")}),
    "tokenised": ([row | {"margin": at / 4} for at, row in enumerate(TOKENISED)], {"model": EXPERTS}),
    "over-long": (
        IMPLICIT,
        {
            "max_length": 16,
            "model": EXPERTS,
            "extras": parity.with_lora(task_type="SEQ_CLS", target_modules=["q_proj"]),
        },
    ),
    "dropout": (PAIRS, {"model": DROPOUT}),
    "by name": (
        PAIRS,
        {"model": lambda: tiny.saved(tiny.language_model()), "extras": lambda: {"processing_class": None}},
    ),
    "by name, LoRA": (
        PAIRS,
        {"model": lambda: tiny.saved(tiny.language_model()), "extras": parity.with_lora(task_type="SEQ_CLS")},
    ),
    "older columns": ([{name.replace("_", "_input_"): ids for name, ids in row.items()} for row in TOKENISED], {}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_script_trains_and_evaluates_as_under_trl(case):
    rows, options = CASES[case]
    theirs, found = parity.assert_same_run("Reward", rows, **{"model": tiny.reward_model} | options)
    parity.assert_same_logs(*(each.evaluate(Dataset.from_list(rows)) for each in (found, theirs)))


def test_the_top_level_trainer_disables_dropout_if_trls_config_says_so():
    def losses(model, **options):
        trainer = ours.RewardTrainer(model, parity.config("Reward", **options), None, PAIRS, None, tiny.tokenizer())
        trainer.train()
        return tiny.logged(trainer)

    expected = losses(tiny.reward_model("gpt2"))
    assert losses(DROPOUT(), disable_dropout=True) == pytest.approx(expected)
    assert losses(DROPOUT(), disable_dropout=False) != pytest.approx(expected)


def test_rows_that_are_all_too_long_are_an_error():
    with pytest.raises(ours.DataError, match="no rows left with max_length=2"):
        parity.trainer(door, "Reward", PAIRS, tiny.reward_model, max_length=2)
