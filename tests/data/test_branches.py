"""Conversations whose template rewrites earlier turns, against one row for each answer."""

import json
from pathlib import Path

import datasets
import pytest
import torch
from transformers import DataCollatorForSeq2Seq

from hf_rlhf_trainers import (
    DataError,
    DPOArguments,
    DPOTrainer,
    ILQLArguments,
    ILQLTrainer,
    Loss,
    SFTArguments,
    SFTTrainer,
    check_data,
)
from hf_rlhf_trainers.data.processors.base import Limits
from hf_rlhf_trainers.data.processors.sft import SFTProcessor

from .. import launching, tiny
from ..samples import jsonl, labelled_texts, say

FORGETFUL = tiny.CHATML.replace(
    "{{ m.content }}", "{{ m.reasoning_content + '=' if loop.last and m.reasoning_content }}{{ m.content }}"
)


def conversation(answers, topic="cat"):
    exchanges = [
        (say("user", f" {topic} {n}"), say("assistant", " dog", reasoning_content=f" {n} sat")) for n in range(answers)
    ]
    return [turn for exchange in exchanges for turn in exchange]


CHATS = [{"messages": conversation(answers, topic)} for answers, topic in ((3, "cat"), (1, "hill"), (2, "tree"))]
SINGLE = [
    {"prompt": row["messages"][:turn], "completion": row["messages"][turn : turn + 1]}
    for row in CHATS
    for turn in range(1, len(row["messages"]), 2)
]


def tokenizer():
    return tiny.tokenizer(chat_template=FORGETFUL)


def trainer_for(rows, trainer_class=SFTTrainer, arguments=SFTArguments, collator=None, metrics=None, **options):
    args = tiny.arguments(arguments, **{"max_steps": 1, "per_device_train_batch_size": len(rows), **options})
    return trainer_class(tiny.language_model(), args, collator, rows, rows, tokenizer(), compute_metrics=metrics)


def answer_log_prob(model, turns):
    """Of the last of `turns`, from the stock model on that row alone."""
    prompt = tokenizer().apply_chat_template(turns[:-1], add_generation_prompt=True, return_dict=False)
    ids = torch.tensor([prompt + tokenizer().encode(f"{turns[-1]['reasoning_content']}={turns[-1]['content']}<|end|>")])
    return model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[len(prompt) - 1 :].sum().item()


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("how", ["list", "file", "own collator", "accumulated"])
def test_a_step_on_conversations_is_a_step_on_one_row_for_each_answer(how, fast_path):
    collator = DataCollatorForSeq2Seq(tokenizer()) if how == "own collator" else None
    size = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3} if how == "accumulated" else {}
    rows = datasets.Dataset.from_list(CHATS) if how == "file" else CHATS
    branched, plain = (
        trainer_for(rows, collator=collator, fast_path=fast_path, optim="sgd", **size),
        trainer_for(SINGLE, optim="sgd"),
    )
    assert len(branched.train_dataset) == 3
    assert branched.train().training_loss == pytest.approx(plain.train().training_loss, rel=1e-5)
    torch.testing.assert_close(branched.model.state_dict(), plain.model.state_dict())


def test_the_log_and_the_check_give_the_cost_beside_one_row_for_each_answer(notices):
    rows = [row["input_ids"][:-1] for row in trainer_for(SINGLE[:3]).train_dataset]
    distinct = len({tuple(ids[:end]) for ids in rows for end in range(1, len(ids) + 1)}) + 1  # And the last newline.
    cost = f"{distinct} distinct tokens, where one row for each answer would have {sum(map(len, rows))}"
    trainer_for(CHATS[:2])
    split = "1 of 2 rows are split into several sequences (branches)"
    assert f"{split}, because the chat template rewrites earlier turns: {cost}" in notices()[-1]
    Path("chat.jinja").write_text(FORGETFUL)
    report = check_data("sft", tiny.saved(tiny.language_model()), CHATS[:2], chat_template_path="chat.jinja")
    assert cost in report.warnings[0]
    assert report.examples["row 0"].count("branch") == 3


def test_evaluation_has_a_result_for_each_conversation():
    seen = []
    trainer = trainer_for(
        CHATS,
        metrics=lambda each: seen.append(each) or {},
        per_device_eval_batch_size=2,
        include_for_metrics=["inputs"],
    )
    assert trainer.evaluate()["eval_perplexity"] == pytest.approx(
        trainer_for(SINGLE).evaluate()["eval_perplexity"], rel=1e-5
    )
    logits, labels = (torch.as_tensor(each) for each in (seen[0].predictions, seen[0].label_ids))
    nll = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none").sum(1)
    expected = [
        sum(answer_log_prob(trainer.model, turns[:end]) for end in range(2, len(turns) + 1, 2))
        for turns in (row["messages"] for row in CHATS)
    ]
    assert (-nll).tolist() == pytest.approx(expected, rel=1e-4)
    assert seen[0].inputs.shape == labels.shape


def test_predictions_answer_each_conversations_last_question():
    trainer = trainer_for(CHATS, predict_with_generate=True, max_new_tokens=4, per_device_eval_batch_size=2)
    whole, last = trainer.predict(CHATS), trainer.predict([SINGLE[2], SINGLE[3], SINGLE[5]])
    assert whole.predictions.tolist() == last.predictions.tolist()
    assert [(row["prompt"], row["label"]) for row in whole.rows] == [(row["prompt"], row["label"]) for row in last.rows]


def test_a_loss_of_ones_own_has_a_row_and_a_column_value_for_each_conversation():
    class Weighted(SFTTrainer):
        loss_columns = ("weight",)

        def loss(self, batch, policy):
            return Loss(-policy.logprobs * batch.columns["weight"][:, None])

    weighted = trainer_for([row | {"weight": n} for n, row in enumerate(CHATS)], Weighted)
    plain = trainer_for([row | {"weight": n} for n, row in zip([0, 0, 0, 1, 2, 2], SINGLE, strict=True)], Weighted)
    assert weighted.evaluate()["eval_loss"] == pytest.approx(plain.evaluate()["eval_loss"], rel=1e-5)
    assert weighted.train().training_loss == pytest.approx(plain.train().training_loss, rel=1e-5)


def test_for_ilql_a_conversation_is_one_episode():
    class Watched(ILQLTrainer):
        def loss(self, batch, policy):
            seen.append((policy.loss_mask.sum(1).tolist(), batch.columns["reward"].tolist()))
            return super().loss(batch, policy)

    seen, rows = [], [row | {"reward": n} for n, row in enumerate(CHATS)]
    trainer = trainer_for(
        rows, Watched, ILQLArguments, train_sampling_strategy="sequential", per_device_eval_batch_size=3
    )
    trainer.train()
    trainer.evaluate()
    assert seen == [([sum(label != -100 for label in row["labels"]) for row in trainer.train_dataset], [0, 1, 2])] * 2


@pytest.mark.parametrize("options", [{}, {"precompute_ref_log_probs": True}, {"max_length": 120}])
def test_dpo_sums_a_responses_answers_each_in_its_own_context(options):
    pairs = [
        {"prompt": turns[:1], "chosen": turns[1:], "rejected": turns[1:2]}
        for turns in (conversation(3), conversation(2, "hill"))
    ]
    trainer = trainer_for(datasets.Dataset.from_list(pairs), DPOTrainer, DPOArguments, **options)
    model, sides = (
        tiny.language_model(),
        [[(conversation(3), end) for end in (2, 4, 6)], [(conversation(2, "hill"), end) for end in (2, 4)]],
    )
    expected = sum(answer_log_prob(model, turns[:end]) for side in sides for turns, end in side) / 2
    assert trainer.train().training_loss == pytest.approx(0.693147, rel=1e-4)
    assert tiny.logged(trainer, "chosen_log_prob")[0] == pytest.approx(expected, rel=1e-4)
    assert len(trainer.predict(pairs).rows) == 2


def test_a_collator_or_loader_that_would_join_the_branches_is_refused():
    class OwnLoader(SFTTrainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, collate_fn=self.data_collator)

    assert len(next(iter(trainer_for(CHATS, OwnLoader).get_train_dataloader()))["input_ids"]) == 3
    with pytest.raises(DataError, match="needs a row of its own"):
        trainer_for(CHATS, OwnLoader, collator=DataCollatorForSeq2Seq(tokenizer()))


def test_each_branch_is_cut_alone_and_options_choose_among_them():
    def learnt(limit=None, turns=CHATS[0]["messages"], **options):
        encoded = SFTProcessor(tokenizer(), Limits(limit), **options)({"messages": turns})
        return labelled_texts(encoded.row, tokenizer()), encoded

    answers = [f" {n} sat= dog<|end|>" for n in range(3)]
    texts, encoded = learnt(12)
    assert (texts, max(encoded.row["branch_lengths"])) == (answers, 12)
    assert learnt(train_on="last_answer")[0] == answers[2:]
    assert (
        learnt(turns=[turn | {"loss": False} if n == 3 else turn for n, turn in enumerate(conversation(3))])[0]
        == answers[::2]
    )
    assert "in the form that the chat template rewrites" in learnt(train_on="all")[1].warning


def test_too_many_branches_are_refused():
    with pytest.raises(DataError, match="the limit is 256 branches"):
        SFTProcessor(tokenizer(), Limits())({"messages": conversation(257)})


@pytest.mark.parametrize("opens", [False, True])
def test_a_history_that_stays_as_it_is_takes_as_many_renderings_at_any_length(opens, monkeypatch):
    def renderings(exchanges):
        own, sizes = tiny.tokenizer(), []
        render = own.apply_chat_template
        monkeypatch.setattr(
            own, "apply_chat_template", lambda turns, **more: sizes.append(len(turns)) or render(turns, **more)
        )
        row = SFTProcessor(own, Limits())(
            {"messages": ([say("user", "a"), say("assistant", " cat")] * exchanges)[opens:]}
        ).row
        assert labelled_texts(row, own) == [" cat<|end|>"] * exchanges
        return len(sizes), sum(size > 10 for size in sizes)

    assert renderings(1000) == renderings(20)


@pytest.mark.launch
def test_two_ranks_with_different_numbers_of_branches_give_what_one_does():
    script = """
import json, torch
from tests.data import test_branches as here
rows = here.CHATS + here.CHATS[1:2]
sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 1}
trainer = here.trainer_for(rows, metrics=lambda each: {"rows": len(each.label_ids)}, **sizes)
metrics = trainer.evaluate(here.CHATS)
found = [metrics["eval_perplexity"], metrics["eval_rows"], trainer.train().training_loss]
if trainer.is_world_process_zero():
    json.dump(found, open("found.json", "w"))
torch.distributed.destroy_process_group()
"""
    Path("script.py").write_text(script)
    launching.run(*launching.ranks(), "script.py")
    alone = trainer_for(CHATS + CHATS[1:2])
    expected = [alone.evaluate(jsonl(CHATS))["eval_perplexity"], 3, alone.train().training_loss]
    assert json.loads(Path("found.json").read_text()) == pytest.approx(expected, rel=1e-4)
