"""`KTOTrainer`."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset

from hf_rlhf_trainers import DataError, KTOArguments, KTOTrainer, Loss
from hf_rlhf_trainers.losses.kto import kto_loss

from .. import online, tiny
from ..distributed import backends
from ..simulated_device import recording_waits, simulated_device
from .test_dpo import token_log_probs

exhaustive = pytest.mark.exhaustive
APO, PRECOMPUTED = {"loss_type": "apo_zero_unpaired"}, {"precompute_ref_log_probs": True}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 2}
SGD = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0.0}
IN_ORDER = {"train_sampling_strategy": "sequential"}


def feedback(count=12, preamble=""):
    sides = ["rejected" if number % 3 == 1 else "chosen" for number in range(count)]
    rows = zip(tiny.pairs(count), sides, strict=True)
    return [
        {"prompt": row["prompt"] + preamble, "completion": row[side], "label": side == "chosen"} for row, side in rows
    ]


def kto(model=None, options=None, arguments=tiny.arguments, **settings):
    options = {"train_dataset": feedback(), "processing_class": tiny.tokenizer(), **(options or {})}
    args = arguments(KTOArguments, **{"max_steps": 4, **settings})
    return KTOTrainer(tiny.language_model() if model is None else model, args, **options)


def far_reference(kind="llama"):
    """It finds most text unlikelier than the policy does, so that the estimate of the KL is above 0."""
    return tiny.language_model(kind, initializer_range=0.2, initializer_factor=1.5).eval()


def first_batch(trainer):
    return next(iter(trainer.get_train_dataloader()))


def test_the_loss_by_hand():
    # With beta 2, a log-ratio that is ln(3) / 2 from the KL gives a sigmoid of 3/4 or 1/4.
    step, labels = math.log(3) / 2, torch.tensor([1, 1, 0, 0, 1, 0])
    log_ratios = torch.tensor([5 + step, 5 - step, 5 + step, 5 - step, -1e4, -1e4], requires_grad=True)
    losses = kto_loss(log_ratios, labels, 5.0, beta=2, desirable_weight=4, undesirable_weight=8)
    assert losses.tolist() == pytest.approx([1, 3, 6, 2, 4, 0])
    assert torch.autograd.grad(losses.sum(), log_ratios)[0].tolist() == pytest.approx([-1.5, -1.5, 3, 3, 0, 0])
    assert kto_loss(log_ratios.bfloat16(), labels, 0.0, 0.1).dtype == torch.float32


@pytest.mark.parametrize(
    ("kind", "data", "settings"),
    [
        ("llama", "long prompts", {}),
        ("llama", "short prompts", {}),
        ("llama", "pairs", {}),
        ("llama", "pairs", APO),
        ("llama", "long prompts", {"fast_path": False}),
        ("t5", "pairs", {}),
        *(pytest.param(kind, "long prompts", {}, marks=exhaustive) for kind in tiny.STRATEGIES),
    ],
)
def test_loss_gradients_and_metrics_equal_those_written_out_one_response_at_a_time(kind, data, settings):
    rows = tiny.pairs(6) if data == "pairs" else feedback(6, " the cat sat" * 6 * (data == "long prompts"))
    sides = [("chosen", True), ("rejected", False)] if data == "pairs" else [("completion", None)]
    model, reference = tiny.language_model(kind), far_reference(kind)

    def log_ratio(prompt, response):
        return (
            token_log_probs(model, prompt, response).sum() - token_log_probs(reference, prompt, response).sum().item()
        )

    cases = [(number, row, side, row.get("label", label)) for number, row in enumerate(rows) for side, label in sides]
    kl = torch.stack([log_ratio(row["prompt"], rows[number - 1][side]) for number, row, side, _ in cases]).mean().item()
    assert kl > 0.1
    kl = 0 if settings == APO else kl
    good, bad = (
        torch.stack([log_ratio(row["prompt"], row[side]) for _, row, side, label in cases if label == wanted])
        for wanted in (True, False)
    )
    loss = torch.cat([1.5 * (1 - torch.sigmoid(0.2 * (good - kl))), 0.7 * (1 - torch.sigmoid(0.2 * (kl - bad)))]).mean()
    expected = tiny.gradients(model, loss)
    metrics = {"loss": loss, "desirable_reward": 0.2 * good.mean(), "undesirable_reward": 0.2 * bad.mean()}
    metrics = {name: each.item() for name, each in metrics.items()} | ({"kl": kl} if kl else {})

    model.zero_grad()
    settings = {"beta": 0.2, "desirable_weight": 1.5, "undesirable_weight": 0.7, "max_grad_norm": 0.0, **settings}
    options = {"train_dataset": rows, "ref_model": reference}
    trainer = kto(model, options, max_steps=1, per_device_train_batch_size=6, **settings)
    evaluated = trainer.evaluate(rows)  # In batches of 4 and 2.
    (found,) = online.gradients(trainer)
    assert tiny.relative_error({key: found[f"pretrained_model.{key}"] for key in expected}, expected) < 1e-4
    assert {name: evaluated[f"eval_{name}"] for name in metrics} == pytest.approx(metrics, abs=2e-4)
    assert {name: tiny.logged(trainer, name)[0] for name in metrics} == pytest.approx(metrics, abs=2e-4)
    assert trainer.compute_path.fast == (kind != "t5" and "fast_path" not in settings)


@pytest.mark.parametrize(
    ("prompt", "passes"), [(40, [(58, False), (58, True)]), (4, [(22, False), (13, False), (13, True)])]
)
def test_a_long_prompt_is_computed_once_by_each_model_and_long_answers_spare_the_backward_pass(prompt, passes):
    rows = [{"prompt_ids": [10 + n] * prompt, "completion_ids": [20 + n] * 9, "label": n} for n in range(2)]
    trainer, seen = kto(options={"train_dataset": rows}, max_steps=1), []
    trainer.evaluate(rows)  # The models are tested in their first pass.
    for model in (trainer.model.pretrained_model, trainer.model.companions["reference"]):
        model.model.layers[0].mlp.register_forward_pre_hook(
            lambda _, inputs: seen.append((inputs[0][..., 0].numel() / len(rows), inputs[0].requires_grad))
        )
    trainer.train()
    assert seen == passes


def test_a_mismatched_response_is_of_another_prompt_and_fits_max_length():
    parts = [([5, 6], [10]), ([5, 6], [11]), ([7, 7, 7, 7], [12]), ([8], [13, 14, 15, 16])]
    rows = [{"prompt_ids": prompt, "completion_ids": answer, "label": 1} for prompt, answer in parts]
    trainer, streaming = (
        kto(options={"train_dataset": each}, max_length=5, **IN_ORDER) for each in (rows, tiny.SizedStream(rows))
    )
    for batch in (first_batch(trainer), first_batch(streaming), trainer.data_collator(list(trainer.train_dataset))):
        assert batch["input_ids"][4:].tolist() == [[5, 6, 13, 14, 15]] * 2 + [[7, 7, 7, 7, 11], [8, 12, 0, 0, 0]]
        assert (batch["labels"][4:] != -100).sum(1).tolist() == [3, 3, 1, 1]


def test_every_form_of_a_row_gives_the_same_batch():
    def turns(row):
        return [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]

    rows, encode = feedback(4), tiny.tokenizer().encode
    ids = [(encode(row["prompt"]), [*encode(row["completion"]), tiny.EOS], row["label"]) for row in rows]
    texts = [
        rows,
        Dataset.from_list(rows),
        [{"prompt_ids": a, "completion_ids": b, "label": np.bool_(label)} for a, b, label in ids],
        Dataset.from_list([{"prompt_ids": a, "completion_ids": b, "label": int(label)} for a, b, label in ids]),
        [{"input_ids": a + b, "labels": [-100] * len(a) + b, "label": torch.tensor(label)} for a, b, label in ids],
        [{"input_ids": a + b, "completion_mask": [0] * len(a) + [1] * len(b), "label": 1.0 * c} for a, b, c in ids],
    ]
    chats = [
        [{"prompt": turns(row)[:1], "completion": turns(row)[1:], "label": row["label"]} for row in rows],
        [{"messages": turns(row), "label": row["label"]} for row in rows],
        [{"instruction": row["prompt"], "output": row["completion"], "kto_tag": row["label"]} for row in rows],
    ]
    for forms in (texts, chats):
        first, *others = (first_batch(kto(options={"train_dataset": each}, **IN_ORDER)) for each in forms)
        assert first["label"].tolist() == [[1], [0], [1], [1]]
        torch.testing.assert_close(others, [first] * len(others))


def test_labels_are_read_as_files_hold_them(notices):
    cells = ["True", "FALSE", "1", "0", "1.0", " no", "Yes"]
    Path("rows.csv").write_text("prompt,completion,Label\n" + "".join(f"a {cell},b,{cell}\n" for cell in cells))
    rows = [{"prompt": "a", "completion": "b", "thumb": each} for each in (True, "false", 1, 0, 1.0, 0.0, "true")]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for file, settings in (("rows.csv", {}), ("rows.jsonl", {"columns": "label=thumb"})):
        trainer = kto(options={"train_dataset": file}, per_device_train_batch_size=7, **IN_ORDER, **settings)
        assert first_batch(trainer)["label"].flatten().tolist() == [1, 0, 1, 0, 1, 0, 1]
    assert notices() == []


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "completion": "b"}, "row 1: it has no `label`"),
        ({"prompt": "a", "completion": "b", "label": math.nan}, "row 1: it has no `label`"),
        ({"prompt": "a", "completion": "b", "label": 0.5}, "`label` holds 0.5; expected true or false"),
        ({"prompt": "a", "completion": "b", "label": -1}, "`label` holds -1; expected true or false"),
        ({"prompt": "a", "label": True}, "no response"),
        ({"prompt": "a", "responses": ["b", "c", "d"]}, "more than two levels"),
    ],
)
def test_a_bad_row_is_named(row, message):
    with pytest.raises(DataError, match=message):
        kto(options={"train_dataset": [feedback(1)[0], row]})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss_type": "sigmoid"}, "loss_type must be one of kto, apo_zero_unpaired"),
        ({"beta": 0}, "beta must be above 0"),
        ({"undesirable_weight": -1}, "undesirable_weight must be 0 or more"),
        ({"max_tokens_per_forward": 100}, "depends on which rows share a batch"),
        (PRECOMPUTED | SYNCED, "an adapter or with precompute_ref_log_probs"),
        ({"neftune_noise_alpha": 5}, "does not support NEFTune"),
    ],
)
def test_bad_options_are_refused_before_the_model_loads(settings, message):
    with pytest.raises(ValueError, match=message):
        kto("no-such-model", **settings)


@pytest.mark.parametrize(
    ("common", "changed"),
    [
        ({"num_train_epochs": 2, "max_steps": -1}, PRECOMPUTED),
        (APO, {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}),
        (APO, {"max_tokens_per_forward": 30}),
    ],
)
def test_these_options_change_no_weight(common, changed):
    rows, runs = [*feedback(8, " the cat sat" * 4), *tiny.pairs(4, seed=1)], []
    for settings in (common, common | changed):
        runs.append(trainer := kto(options={"train_dataset": rows, "ref_model": far_reference()}, **SGD, **settings))
        trainer.train()
    torch.testing.assert_close(*(tiny.weights(each.model.pretrained_model) for each in runs), atol=1e-5, rtol=1e-4)
    assert tiny.logged(runs[0], "kl") == pytest.approx(tiny.logged(runs[1], "kl"), abs=1e-4)


@pytest.mark.parametrize(("adapter", "settings"), [(False, SYNCED), (False, PRECOMPUTED), (True, {})])
def test_a_resumed_run_equals_an_uninterrupted_one(adapter, settings):
    def run(folder, checkpoint=None):
        options = {"peft_config": {"r": 2, "target_modules": "all-linear"}} if adapter else {}
        trainer = kto("base", options, output_dir=folder, save_strategy="steps", save_steps=2, **settings)
        trainer.train(checkpoint)
        return trainer

    online.base()
    whole, resumed = run("whole"), run("resumed", "whole/checkpoint-2")
    assert tiny.history(resumed) == tiny.history(whole)
    assert tiny.logged(whole)[0] == pytest.approx(0.5)
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), atol=0, rtol=0)


def test_it_learns_and_predicts_a_reward_for_each_row():
    trainer = kto(options={"train_dataset": feedback(32)}, max_steps=16, learning_rate=1e-2)
    trainer.train()
    (pair,) = tiny.pairs(1, seed=5)
    rows = [pair, *({"prompt": pair["prompt"], "completion": pair[side]} for side in ("chosen", "rejected"))]
    predictions = trainer.predict(rows)
    both, good, bad = predictions.rows
    assert both == tiny.approximately({"chosen": good["score"], "rejected": bad["score"]})
    assert good["score"] > bad["score"] + 0.2
    expected = [[good["score"], bad["score"]], [good["score"], -100], [bad["score"], -100]]
    np.testing.assert_allclose(predictions.predictions, expected, atol=1e-4)
    np.testing.assert_equal(predictions.label_ids, [[1, 0], [math.nan, -100], [math.nan, -100]])


def test_a_subclass_weighs_each_response_by_a_column_of_its_row():
    class Weighted(KTOTrainer):
        loss_columns = ("weight",)

        def loss(self, batch, outputs):
            return Loss(super().loss(batch, outputs).values * batch.columns["weight"])

    rows = [{**tiny.pairs(1)[0], "weight": 4}, {**feedback(2)[1], "weight": 10}]
    trainer = Weighted(tiny.language_model(), tiny.arguments(), train_dataset=rows, processing_class=tiny.tokenizer())
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(0.5 * (4 + 4 + 10) / 3)


@pytest.mark.parametrize("preamble", ["", " the cat sat" * 6], ids=["two passes", "one pass"])
def test_a_batch_does_not_make_the_host_wait(preamble):
    with simulated_device():
        trainer = kto(online.base(), {"train_dataset": feedback(8, preamble)}, use_cpu=False, max_steps=2)
        trainer.train()
        batch = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 1, trainer.args.device)[0][0]
        with recording_waits() as waits:
            trainer.training_step(trainer.model, batch)
    assert waits == []


def results(backend):
    """From one process if there is no `backend`, and otherwise from one of two."""
    found = []
    # In order, one process has long prompts where the other has short ones.
    rows = [*feedback(2, " the cat sat" * 8), *tiny.pairs(2, seed=1), *feedback(8)[2:]]
    for settings in ({}, PRECOMPUTED):

        def arguments(arguments_class, **options):
            return backends.arguments(backend, arguments_class, **options)

        options = {"train_dataset": rows, "eval_dataset": rows[:5], "ref_model": "far"}
        settings = settings | SGD | IN_ORDER | {"per_device_train_batch_size": 2 if backend else 4, "max_steps": 2}
        trainer = kto("base", options, arguments, **settings)
        trainer.train()
        found += [*tiny.logged(trainer), *tiny.logged(trainer, "kl"), trainer.evaluate()["eval_loss"]]
    return found


@pytest.mark.launch
@pytest.mark.parametrize("backend", ["ddp", *(pytest.param(each, marks=exhaustive) for each in ("zero3", "fsdp2"))])
def test_two_processes_equal_one(backend):
    online.base(), tiny.saved(far_reference(), "far")
    (found,) = backends.on_ranks(backend, [results])
    assert list(found) == [pytest.approx(results(None), abs=1e-4)] * 2


def test_one_table_may_hold_labelled_rows_and_pairs():
    columns = dict.fromkeys(("prompt", "completion", "label", "chosen", "rejected"))
    rows = [columns | row for row in (*tiny.pairs(2), *(each | {"label": True} for each in tiny.completions(2)))]
    trainer = KTOTrainer(tiny.language_model(), tiny.arguments(), None, Dataset.from_list(rows), None, tiny.tokenizer())
    assert [row["label"] for row in trainer.train_dataset] == [None, None, True, True]
