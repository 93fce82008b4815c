import inspect
import json
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from peft import PromptTuningConfig, get_peft_model
from torch.nn.functional import softplus

from hf_rlhf_trainers import PairwiseDataCollator, RewardArguments, RewardScorer, RewardTrainer

from .. import tiny
from ..tiny import EOS

RANKED = [
    {"prompt": " the cat", "responses": [" sat", " ran over", " flew", " a"], "scores": [1, 3, 1, 0]},
    {"prompt": " a dog", "responses": [" good", " bad"], "scores": [0, 1]},
    {"prompt": " a bird", "responses": [" on", " under the", " over"], "scores": [3, 2, 1]},
]
RANKED_AS_PAIRS = [
    {"prompt": row["prompt"], "chosen": better, "rejected": worse}
    for row in RANKED
    for better, high in zip(row["responses"], row["scores"], strict=True)
    for worse, low in zip(row["responses"], row["scores"], strict=True)
    if high > low
]


def build(rows=None, model=None, args=None, **options):
    options = {"processing_class": tiny.tokenizer(), **options}
    return RewardTrainer(model or tiny.reward_model(), args or tiny.arguments(), train_dataset=rows, **options)


def naive_scores(model, rows):
    encode = tiny.tokenizer().encode
    sides = ([[*encode(row["prompt"] + row[side]), EOS] for row in rows] for side in ("chosen", "rejected"))
    return [tiny.scores_alone(model, ids).detach() for ids in sides]


def step_gradients(rows, batch_size, accumulation=1, **options):
    recorder = tiny.GradientRecorder()
    settings = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
    args = tiny.arguments(max_grad_norm=0, optim="sgd", train_sampling_strategy="sequential", **settings)
    trainer = build(rows, args=args, callbacks=[recorder], **options)
    trainer.train()
    return recorder.steps, tiny.logged(trainer)


def with_built_in_adapter():
    model = tiny.reward_model()
    model.add_adapter(tiny.lora(target_modules=["q_proj"]))
    return model


def test_it_takes_the_stock_arguments_in_the_stock_order():
    stock = list(inspect.signature(transformers.Trainer).parameters)
    assert list(inspect.signature(RewardTrainer).parameters)[: len(stock)] == stock


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom", "bert", "roberta"])
@pytest.mark.parametrize("fast_path", [True, False])
def test_padding_batch_size_and_partners_change_no_score(kind, fast_path):
    model, rows = tiny.reward_model(kind), tiny.branching_rows()[:6]
    trainer = build(model=model, args=tiny.arguments(RewardArguments, fast_path=fast_path))
    expected = tiny.scores_alone(model.eval(), rows)
    for side in ("left", "right"):
        for chosen in ([0, 1, 2, 3, 4, 5], [3, 1], [5, 0], [2, 4, 1, 0]):
            _, outputs = trainer.compute_loss(model, tiny.padded([rows[i] for i in chosen], side), return_outputs=True)
            torch.testing.assert_close(outputs.logits[:, 0], expected[chosen], atol=1e-5, rtol=0)


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("side", ["left", "right"])
def test_the_score_is_read_at_the_last_attended_token_when_pad_is_eos(fast_path, side):
    model, rows = tiny.reward_model(pad_token_id=EOS), [[7, 8, EOS], [7, EOS, 9, EOS, EOS], [7, EOS, 9], [9, 0]]
    expected = torch.cat([model.score(model.model(torch.tensor([row])).last_hidden_state[0, -1]) for row in rows])
    args = tiny.arguments(RewardArguments, fast_path=fast_path)
    trainer = build(model=model, args=args, processing_class=tiny.tokenizer(pad="</s>"))
    _, outputs = trainer.compute_loss(model, tiny.padded(rows, side, EOS), return_outputs=True)
    torch.testing.assert_close(outputs.logits[:, 0], expected)


def test_prompt_tuning_reads_the_last_token_too():
    trainer = build(peft_config=PromptTuningConfig(num_virtual_tokens=3))
    found = trainer.predict(tiny.pairs(4)).predictions
    torch.testing.assert_close(torch.tensor(found), torch.stack(naive_scores(trainer.model, tiny.pairs(4)), 1))


@pytest.mark.parametrize("batch_size", [1, 3, 8])
def test_evaluation_equals_the_naive_computation(batch_size):
    rows = [{**row, "margin": index / 10} for index, row in enumerate(tiny.pairs(7))]
    options = {"margin": 0.5, "label_smoothing_factor": 0.1, "center_rewards_coefficient": 0.2}
    args = tiny.arguments(RewardArguments, per_device_eval_batch_size=batch_size, dataloader_drop_last=True, **options)
    trainer = build(args=args, eval_dataset={"dev": datasets.Dataset.from_list(rows)})
    chosen, rejected = naive_scores(trainer.model, rows)
    gap = chosen - rejected - 0.5 - torch.arange(7) / 10
    expected = {
        "loss": 0.9 * softplus(-gap) + 0.1 * softplus(gap) + 0.2 * (chosen + rejected) ** 2,
        "accuracy": chosen > rejected,
        "margin": chosen - rejected,
        "mean_reward": (chosen + rejected) / 2,
        "longer_accuracy": torch.tensor([row["chosen"].count(" ") > row["rejected"].count(" ") for row in rows]),
    }
    metrics = trainer.evaluate()
    for name, values in expected.items():
        assert metrics[f"eval_dev_{name}"] == pytest.approx(values.float().mean().item(), abs=1e-5), name


def test_an_identical_pair_is_a_tie_and_no_win():
    metrics = build().evaluate([{"chosen": " the cat", "rejected": " the cat"}])
    assert (metrics["eval_accuracy"], metrics["eval_margin"]) == (0, 0)


def test_it_learns_and_logs_as_it_goes():
    args = tiny.arguments(num_train_epochs=3, learning_rate=1e-2, logging_steps=4)
    trainer = build(tiny.pairs(32), args=args, eval_dataset=tiny.pairs(32, seed=1))
    assert trainer.evaluate()["eval_accuracy"] < 0.9
    trainer.train()
    assert len(tiny.logged(trainer, "longer_accuracy")) == len(tiny.logged(trainer)) == 6
    assert tiny.logged(trainer, "accuracy")[-1] == trainer.evaluate()["eval_accuracy"] == 1


def test_training_equals_trls():
    trl = pytest.importorskip("trl")
    rows, options = datasets.Dataset.from_list(tiny.pairs(12)), {"center_rewards_coefficient": 0.1, "bf16": False}
    ours = build(rows, args=tiny.arguments(RewardArguments, **options))
    ours.train()
    config = tiny.arguments(trl.RewardConfig, gradient_checkpointing=False, **options)
    theirs = trl.RewardTrainer(tiny.reward_model(), config, train_dataset=rows, processing_class=tiny.tokenizer())
    theirs.train()
    for name in ("loss", "grad_norm", "accuracy", "margin", "mean_reward"):
        assert tiny.logged(ours, name) == pytest.approx(tiny.logged(theirs, name), abs=1e-4), name


def hinge(outputs, labels, num_items_in_batch):
    chosen, rejected = outputs.logits.view(2, -1)
    return (1 - chosen + rejected).relu().sum() / num_items_in_batch


@pytest.mark.parametrize(
    ("rows", "options"),
    [(tiny.pairs(11), {}), (tiny.pairs(11), {"compute_loss_func": hinge}), ((RANKED * 4)[:11], {})],
)
def test_accumulation_equals_one_batch_with_a_short_last_window(rows, options):
    (whole, whole_losses), (parts, part_losses) = (
        step_gradients(rows, *split, **options) for split in [(8, 1), (2, 4)]
    )
    assert len(whole) == 2
    assert max(map(tiny.relative_error, parts, whole)) < 1e-5
    assert part_losses == pytest.approx(whole_losses, abs=1e-5)


def test_a_users_loss_replaces_ours():
    chosen, rejected = naive_scores(tiny.reward_model(), tiny.pairs(4))
    _, losses = step_gradients(tiny.pairs(4), 4, compute_loss_func=hinge)
    assert losses == pytest.approx([(1 - chosen + rejected).relu().mean().item()])


def test_ranked_responses_equal_their_pairs_in_one_forward_pass():
    (ranked, ranked_losses), (paired, pair_losses) = step_gradients(RANKED, 3), step_gradients(RANKED_AS_PAIRS, 9)
    assert tiny.relative_error(ranked[0], paired[0]) < 1e-5
    assert ranked_losses == pytest.approx(pair_losses)

    trainer, passes = build(RANKED), []
    assert trainer.compute_path.fast
    trainer.model.model.register_forward_hook(lambda *_: passes.append(1))
    trainer.train()
    assert len(passes) == 1


def left_padding_collator(features):
    return tiny.padded([row[side] for side in ("chosen_ids", "rejected_ids") for row in features], "left")


def test_every_way_to_pass_the_same_pairs_trains_alike():
    rows, tokenizer = tiny.pairs(), tiny.tokenizer()
    ids = [
        {f"{side}_ids": [*tokenizer.encode(row["prompt"] + row[side]), EOS] for side in ("chosen", "rejected")}
        for row in rows
    ]

    def losses(dataset, **options):
        trainer = build(dataset, args=tiny.arguments(train_sampling_strategy="sequential", max_steps=2), **options)
        trainer.train()
        assert trainer.compute_path.fast
        return tiny.logged(trainer)

    expected, table = losses(rows), datasets.Dataset.from_list
    for dataset in (table(rows), table(rows).to_iterable_dataset(), ids, table(ids).with_format("torch")):
        assert losses(dataset) == pytest.approx(expected)
    assert losses(ids, processing_class=None) == pytest.approx(expected)
    for collator in (left_padding_collator, PairwiseDataCollator(tokenizer, pad_to_multiple_of=8)):
        assert losses(rows, data_collator=collator) == pytest.approx(expected, abs=1e-5)


def test_grouping_by_length_works_on_pairs():
    trainer = build(tiny.pairs(16), args=tiny.arguments(train_sampling_strategy="group_by_length"))
    widths = [batch["input_ids"].shape[1] for batch in trainer.get_train_dataloader()]
    assert widths[0] == max(len(ids) for row in trainer.train_dataset for ids in row.values())
    assert len(widths) == 4


def test_token_types_from_a_users_collator_reach_an_encoder():
    model, batch = tiny.reward_model("bert").eval(), tiny.padded([[5, 6, 7], [5, 8]])
    batch["token_type_ids"] = torch.tensor([[0, 1, 1], [0, 1, 0]])
    _, outputs = build(model=model).compute_loss(model, batch, return_outputs=True)
    torch.testing.assert_close(outputs.logits, model(**batch).logits)


def test_save_predictions_writes_each_rows_scores_in_order():
    trainer = build(args=tiny.arguments(per_device_eval_batch_size=2, train_sampling_strategy="group_by_length"))
    pair = tiny.pairs(1)[0]
    path = trainer.save_predictions(trainer.predict([pair, RANKED[2], {"text": " a cat"}]))

    texts = [pair["prompt"] + pair["chosen"], pair["prompt"] + pair["rejected"], " a cat"]
    texts += [RANKED[2]["prompt"] + response for response in RANKED[2]["responses"]]
    scores = tiny.scores_alone(trainer.model, [[*tiny.tokenizer().encode(text), EOS] for text in texts]).tolist()
    first, second, third = map(json.loads, path.read_text().splitlines())
    assert path == Path("out/generated_predictions.jsonl")
    assert first == pytest.approx({"chosen": scores[0], "rejected": scores[1]}, abs=1e-5)
    assert second["scores"] == pytest.approx(scores[3:], abs=1e-5)
    assert third == pytest.approx({"score": scores[2]}, abs=1e-5)


def test_compute_metrics_gets_scores_and_ranks():
    def compute_metrics(evaluation):
        assert evaluation.label_ids.tolist() == [[0, 1]] * 7
        return {"mine": (evaluation.predictions[:, 0] > evaluation.predictions[:, 1]).mean()}

    metrics = build(compute_metrics=compute_metrics).evaluate(tiny.pairs(7))
    assert metrics["eval_mine"] == pytest.approx(metrics["eval_accuracy"])


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_the_scorer_tokenises_as_training_did(kind):
    question = [{"role": "user", "content": " the cat" * 9}]
    chat = {side: [*question, {"role": "assistant", "content": side}] for side in ("chosen", "rejected")}
    rows = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in tiny.pairs(5)] + [chat]
    args = tiny.arguments(RewardArguments, max_length=12)
    trainer = build(rows, tiny.reward_model(kind), args, processing_class=tiny.tokenizer("<s> $A"))
    trainer.train()
    trainer.save_model()

    scorer = RewardScorer.from_pretrained("out", batch_size=5)
    scores = scorer([row[side] for row in rows for side in ("chosen", "rejected")])
    assert scores == pytest.approx(trainer.predict(rows).predictions.flatten().tolist(), abs=1e-5)
    assert scorer([]) == []
    for single in ("a text", question):
        with pytest.raises(TypeError, match="put it in a list"):
            scorer(single)


@pytest.mark.parametrize(("kind", "context"), [("gpt2", 128), ("roberta", 128)])
def test_max_length_is_the_models_context(kind, context):
    trainer = build([{"prompt": " cat" * 200, "chosen": " good", "rejected": " bad"}], tiny.reward_model(kind))
    assert len(trainer.train_dataset[0]["chosen_ids"]) == context
    assert trainer.train().training_loss > 0


def test_only_the_token_ids_in_use_are_validated():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"<extra{index}>" for index in range(200)])
    tokenizer.add_special_tokens({"pad_token": "<new pad>"})
    assert tokenizer.pad_token_id >= tiny.VOCABULARY
    assert build(tiny.pairs(), tiny.reward_model("bloom"), processing_class=tokenizer).train().training_loss > 0
    with pytest.raises(ValueError, match=r"row 0: it holds token id .*resize_token_embeddings"):
        build([{"chosen": "<extra199>", "rejected": " a"}], processing_class=tokenizer)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"model": tiny.language_model()}, "got LlamaForCausalLM"),
        (lambda: {"model": tiny.reward_model(num_labels=2)}, "num_labels=2"),
        (lambda: {"model": get_peft_model(tiny.reward_model(), tiny.lora())}, "neither train nor save the reward head"),
        (lambda: {"peft_config": tiny.lora(task_type="CAUSAL_LM")}, "needs 'SEQ_CLS'"),
        (lambda: {"rows": tiny.pairs(), "processing_class": None}, "processing_class"),
        (lambda: {"model": with_built_in_adapter()}, "neither train nor save the reward head"),
        (lambda: {"args": tiny.arguments(include_for_metrics=["inputs"])}, "include_for_metrics"),
        (lambda: {"rows": []}, "has no rows"),
        (lambda: {"rows": [{"responses": [" a", " the"], "scores": [1, 1]}]}, "no response is better"),
        (lambda: {"args": tiny.arguments(neftune_noise_alpha=5)}, "neftune_noise_alpha"),
        (lambda: {"args": tiny.arguments(label_smoothing_factor=0.5)}, "below 0.5"),
        (
            lambda: {"args": tiny.arguments(RewardArguments, margin=1), "compute_loss_func": hinge},
            "margin would have no",
        ),
    ],
)
def test_what_cannot_be_honoured_raises(options, message):
    with pytest.raises(ValueError, match=message):
        build(**options())
