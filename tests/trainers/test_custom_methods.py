"""What a subclass gets for writing its loss."""

import copy
from itertools import permutations
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from torch.nn.functional import logsigmoid

from hf_rlhf_trainers import (
    BaseTrainer,
    DataError,
    DPOTrainer,
    Loss,
    OnlineTrainer,
    RolloutShape,
)

from .. import methods, online, samples, tiny
from ..distributed import backends
from ..methods import METHODS, SGD, build
from ..online import base, gradients

each_method = pytest.mark.parametrize("name", METHODS)


def distributions(model, prompt, ids):
    """From all the logits of one row, the log-probability and the entropy at each of `ids`."""
    logits = model(input_ids=torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
    policy = torch.distributions.Categorical(logits=logits)
    return policy.log_prob(torch.tensor(ids)), policy.entropy()


def answered(model, prompt, answer):
    encode = tiny.tokenizer().encode
    return distributions(model, encode(prompt), [*encode(answer), tiny.EOS])


def naive_terms(name, model, rows, calls):
    """What the loss is a mean of, one row at a time."""
    if name == "reinforce":
        (call,) = calls
        rewards = torch.tensor(online.letters(call["prompts"], call["completions"]))
        for prompt, ids, advantage in zip(call["prompts"], call["ids"], rewards - rewards.mean(), strict=True):
            yield -advantage * distributions(model, tiny.tokenizer().encode(prompt), ids)[0]
    for row in rows if name in ("weighted_token", "confident") else ():
        logprobs, entropy = answered(model, row["prompt"], row["completion"])
        yield -row["weight"] * logprobs if "weight" in row else -(1 - logprobs).sqrt() * logprobs + 0.5 * entropy
    for row in rows if name in ("weighted_preference", "log_ratio") else ():
        sides = [answered(model, row["prompt"], each)[0] for each in row["responses"]]
        for (chosen, high), (rejected, low) in permutations(zip(sides, row["scores"], strict=True), 2):
            if high > low and "weight" in row:
                yield -row["weight"] * logsigmoid(chosen.mean() - rejected.mean())[None]
            elif high > low:  # The reference is the policy before its first step.
                gap = chosen.sum() - rejected.sum()
                yield (gap - gap.detach() - 1).square()[None]


@each_method
@pytest.mark.parametrize(("kind", "strategy"), [("llama", "packed"), ("bloom", "shared_projections")])
def test_a_step_equals_the_loss_written_out_one_row_at_a_time(name, kind, strategy):
    calls = []
    options = {"reward_funcs": online.recording(calls)} if name == "reinforce" else {}
    trainer = build(name, base(kind), options, max_steps=1, per_device_train_batch_size=12, **SGD)
    model = copy.deepcopy(trainer.model)
    (found,) = gradients(trainer)
    loss = torch.cat(list(naive_terms(name, model, METHODS[name][2], calls))).mean()
    assert tiny.logged(trainer) == [pytest.approx(loss.item(), abs=1e-4)]
    assert tiny.relative_error(found, tiny.gradients(model, loss)) < 1e-4
    assert trainer.compute_path.strategy == strategy


@pytest.mark.parametrize("name", ["weighted_preference", "weighted_token", "confident"])
def test_evaluation_gives_the_loss_of_all_rows_as_one_batch(name):
    trainer = build(name, base(), per_device_eval_batch_size=2)
    expected = torch.cat(list(naive_terms(name, trainer.model, METHODS[name][2][:5], []))).mean()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected.item(), abs=1e-4)


@each_method
def test_accumulated_equals_one_large_batch(name):
    whole = gradients(build(name, base(), **SGD))
    parts = gradients(build(name, per_device_train_batch_size=1, gradient_accumulation_steps=4, **SGD))
    assert max(tiny.relative_error(*steps) for steps in zip(parts, whole, strict=True)) < 1e-4


@pytest.mark.parametrize("is_scaled", [True, False])
def test_loss_is_scaled_for_ga_does_not_change_the_gradient_of_a_loss(is_scaled, monkeypatch):
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 1, **SGD}
    (expected,) = gradients(build("weighted_token", base(), **sizes))
    monkeypatch.setattr(METHODS["weighted_token"][0], "loss_is_scaled_for_ga", is_scaled)
    (found,) = gradients(build("weighted_token", **sizes))
    assert tiny.relative_error(found, expected) < 1e-6


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_reward_model_is_refused_as_a_reference(is_saved):
    scorer = tiny.saved(tiny.reward_model(), "scorer") if is_saved else tiny.reward_model()
    with pytest.raises(ValueError, match=r"ref_model must be .*language model"):
        build("log_ratio", base(), {"ref_model": scorer})


@each_method
def test_resumed_equals_uninterrupted(name):
    (whole := build(name, base(), save_strategy="steps", save_steps=2, max_steps=4)).train()
    (resumed := build(name, output_dir="resumed", max_steps=4)).train("out/checkpoint-2")
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), rtol=0, atol=0)


@pytest.mark.launch
@pytest.mark.parametrize(
    "backend", ["ddp", *(pytest.param(b, marks=pytest.mark.exhaustive) for b in ("zero3", "fsdp2"))]
)
def test_two_ranks_equal_one_process(backend):
    base()
    expected = {name: pytest.approx(values, rel=1e-3, abs=1e-4) for name, values in methods.results(None).items()}
    assert backends.on_ranks(backend, [methods.results]) == [(expected, expected)]


def test_a_losss_metrics_are_logged_as_means_over_its_tokens():
    calls = []
    trainer = build("reinforce", base(), {"reward_funcs": online.recording(calls)}, max_steps=1)
    model = copy.deepcopy(trainer.model)
    trainer.train()
    episodes = zip(map(tiny.tokenizer().encode, calls[0]["prompts"]), calls[0]["ids"], strict=True)
    expected = -torch.cat([distributions(model, *episode)[0] for episode in episodes]).mean()
    assert tiny.logged(trainer, "surprise") == [pytest.approx(expected.item(), abs=1e-4)]


def test_a_loss_that_needs_no_reference_gets_none():
    assert list(build("weighted_preference", base()).model.companions) == []
    assert list(build("log_ratio").model.companions) == ["reference"]
    with pytest.raises(ValueError, match="uses no reference, so leave out ref_model"):
        build("weighted_preference", options={"ref_model": "base"})


def test_a_token_loss_projects_only_the_labelled_tokens():
    trainer, projected = build("confident", base(), max_steps=1, per_device_train_batch_size=12), []
    assert trainer.compute_path.fast
    head = trainer.model.get_output_embeddings()
    head.forward = lambda states: projected.append(states.shape[:-1].numel()) or states @ head.weight.T
    trainer.train()
    assert projected == [sum(label != -100 for row in tiny.tokenized(12) for label in row["labels"])]


@pytest.mark.parametrize("name", ["weighted_preference", "weighted_token"])
@pytest.mark.parametrize("form", ["table", "file", "stream", "renamed"])
def test_a_column_reaches_the_loss_from_any_kind_of_dataset(name, form):
    rows, settings = METHODS[name][2], {"train_sampling_strategy": "sequential", "max_steps": 2}
    renamed = [{key.replace("weight", "importance"): value for key, value in row.items()} for row in rows]
    forms = {"table": Dataset.from_list(rows), "file": samples.jsonl(rows), "stream": tiny.SizedStream(rows)}
    (expected := build(name, base(), **settings)).train()
    settings |= {"columns": "weight=importance"} if form == "renamed" else {}
    (found := build(name, options={"train_dataset": forms.get(form, renamed)}, **settings)).train()
    assert tiny.logged(found) == pytest.approx(tiny.logged(expected))


def test_a_column_reaches_an_online_loss():
    class Weighted(methods.ReinforceTrainer):
        loss_columns = ("weight",)

        def loss(self, batch, policy):
            return Loss(batch.columns["weight"][:, None] * super().loss(batch, policy).values)

    rows = [{**row, "weight": 3} for row in online.PROMPTS]
    (plain := build("reinforce", base(), max_steps=1)).train()
    (weighted := Weighted("base", plain.args, train_dataset=rows, reward_funcs=online.letters)).train()
    assert tiny.logged(weighted) == [pytest.approx(3 * tiny.logged(plain)[0], rel=1e-5)]


@pytest.mark.parametrize("name", ["weighted_preference", "weighted_token"])
@pytest.mark.parametrize(("weight", "message"), [(None, "has no `weight`"), ("much", "expected a finite number")])
def test_a_row_without_a_number_in_that_column_is_named(name, weight, message):
    rows = [*METHODS[name][2][:3], {**METHODS[name][2][3], "weight": weight}]
    with pytest.raises(DataError, match=f"row 3: .*{message}"):
        build(name, base(), {"train_dataset": rows})


@each_method
def test_a_loss_that_takes_its_own_mean_is_refused(name):
    trainer = build(name, base())
    whole = trainer.loss
    trainer.loss = lambda *given: Loss(whole(*given).values.mean())
    with pytest.raises(ValueError, match="Leave the mean to the trainer"):
        trainer.train()


@pytest.mark.parametrize("name", ["weighted_preference", "weighted_token"])
@pytest.mark.parametrize("summed", ["term", "count"])
def test_a_term_or_a_count_that_is_already_summed_is_refused(name, summed):
    class Summing(METHODS[name][0]):
        def denominators(self, batch):
            rows = torch.ones(4)
            return super().denominators(batch) | {"rows": 4 if summed == "count" else rows}

        def loss(self, batch, outputs):
            values = super().loss(batch, outputs).values
            return Loss(values, terms={"rows": values.mean() if summed == "term" else torch.ones(4)})

    with pytest.raises(ValueError, match=r"'rows' must be in `denominators` .* each of the batch's 4 examples"):
        Summing(base(), tiny.arguments(), train_dataset=METHODS[name][2]).train()


@pytest.mark.parametrize(
    ("result", "message"), [(lambda each: each, "got Tensor"), (lambda each: Loss(each, {"loss": each}), "'loss'")]
)
def test_other_mistaken_results_are_named(result, message):
    trainer = build("confident", base())
    trainer.loss = lambda batch, policy: result(policy.logprobs)
    with pytest.raises(ValueError, match=message):
        trainer.train()


def test_an_actor_critic_trains_its_values_on_a_shape_that_it_sets_itself():
    class ActorCritic(methods.ReinforceTrainer):
        needs_values = True

        def configure_method(self):
            self.rollout_shape = RolloutShape(epochs=3)
            super().configure_method()

        def advantages(self, rollout):
            return super().advantages(rollout).masked_fill(~rollout.loss_mask, torch.inf)

        def loss(self, batch, policy):
            error = (self.values(batch, policy) - 1).square()
            return Loss(error + 0 * batch.advantages, {"error": error, "old": batch.values, "constant": 0.5})

    args = tiny.arguments(max_steps=3, save_strategy="steps", save_steps=2)
    (trainer := ActorCritic(base(), args, train_dataset=online.PROMPTS, reward_funcs=online.letters)).train()
    first, _, last = tiny.logged(trainer, "error")
    assert last < first == 1
    assert (tiny.logged(trainer, "old"), tiny.logged(trainer, "constant")) == ([0] * 3, [0.5] * 3)
    assert Path("out/checkpoint-2").is_dir()


def test_a_token_loss_can_read_a_reference():
    class Anchored(BaseTrainer):
        needs_reference = True

        def loss(self, batch, policy):
            return Loss(policy.logprobs - self.reference_logprobs(batch))

    rows = tiny.completions(4)
    trainer = Anchored(base(), tiny.arguments(), train_dataset=rows, ref_model=base(folder="other", hidden_size=16))
    policy, reference = (
        torch.cat([answered(model, row["prompt"], row["completion"])[0] for row in rows])
        for model in (trainer.model, trainer.model.companions["reference"])
    )
    trainer.train()
    assert tiny.logged(trainer) == [pytest.approx((policy - reference).mean().item(), abs=1e-4)]


def test_a_margin_that_the_loss_reads_too_still_counts():
    class Reading(DPOTrainer):
        loss_columns = ("margin",)

    (trainer := Reading(base(), tiny.arguments(), None, [{**row, "margin": 3} for row in tiny.pairs(4)])).train()
    assert tiny.logged(trainer) == [pytest.approx(-logsigmoid(torch.tensor(-3.0)).item())]


def test_a_tokenised_row_without_the_column_is_an_error():
    with pytest.raises(DataError, match="has no `weight`"):
        build(
            "weighted_token", base(), {"train_dataset": [*methods.weighted(tiny.tokenized(3)), *tiny.tokenized(1)]}
        ).train()


def test_a_method_that_is_not_written_says_what_it_lacks():
    with pytest.raises(NotImplementedError, match="BaseTrainer needs a loss"):
        BaseTrainer(base(), tiny.arguments(), train_dataset=tiny.completions()).train()
    with pytest.raises(NotImplementedError, match="OnlineTrainer must define advantages"):
        OnlineTrainer("base", tiny.arguments(), train_dataset=online.PROMPTS, reward_funcs=online.letters).train()
