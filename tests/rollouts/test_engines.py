"""Training on what another engine has sampled, with tokens in between that the policy did not choose."""

import copy
import json
from pathlib import Path

import pytest
import torch

from hf_rlhf_trainers import Loss, RolloutEngine, Trajectory

from .. import methods, tiny
from ..methods import SGD
from ..online import base, gradients, grpo, ppo

PROMPT = [7, 8, 9]
ROWS = [{"input_ids": PROMPT}]


def scripted(ids, mask):
    """Its log-probabilities are far from the policy's, so they must not be taken for the trainer's."""
    return Trajectory(ids, list(map(bool, mask)), [-0.01 * token for token in ids], stopped=True)


GAP = scripted([70, 71, 90, 91, 72], [1, 1, 0, 0, 1])
SHORT = scripted([80], [1])
ENDS = scripted([92, 73, 74, 93, 94], [0, 1, 1, 0, 0])
REWARDS = {70: 1.0, 80: 0.0, 92: 0.25}


class ScriptedEngine(RolloutEngine):
    def __init__(self, *trajectories):
        self.trajectories, self.calls = list(trajectories), []

    def sync_weights(self, model):
        self.calls.append(tiny.weights(model))

    def generate(self, requests):
        self.calls.append(requests)
        return self.trajectories


def options(*trajectories, rows=ROWS, **others):
    def reward(completion_ids, **_):
        return [REWARDS[ids[0]] for ids in completion_ids]

    return {"rollout_engine": ScriptedEngine(*trajectories), "reward_funcs": reward, "train_dataset": rows, **others}


def naive_pass(model, trajectory, critic=None):
    """The log-probabilities of the chosen tokens, and the values before them, from one pass over the whole row."""
    ids, mask = torch.tensor([PROMPT + trajectory.token_ids]), torch.tensor(trajectory.loss_mask)
    output, before = model(input_ids=ids), slice(len(PROMPT) - 1, -1)
    logprobs = output.logits[0, before].log_softmax(-1).gather(1, ids[:, len(PROMPT) :].T)[mask, 0]
    values = getattr(output, "value", None) if critic is None else critic.head(critic.pretrained_model(ids)[0])[..., 0]
    return logprobs, None if values is None else values[0, before][mask]


def test_grpos_loss_is_the_one_worked_out_by_hand():
    sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_steps": 1}
    (trainer := grpo(None, options(GAP, SHORT), scale_rewards="none", **sizes)).train()
    # Advantages of 1/2 on three chosen tokens and of -1/2 on one. With the gap's two, it would be -1/3.
    assert tiny.logged(trainer) == [pytest.approx(-(3 / 2 - 1 / 2) / 4)]


@pytest.mark.parametrize("has_critic", [False, True])
def test_ppos_loss_is_the_one_worked_out_by_hand(has_critic):
    given = options(GAP, SHORT, rows=ROWS * 2, value_model=base() if has_critic else None)
    settings = {"gamma": 0.5, "lam": 1.0, "vf_coef": 1.0, "per_device_train_batch_size": 2, "max_steps": 1}
    (trainer := ppo(None, given, **settings)).train()
    # Values start at 0, and whitened advantages sum to 0. The returns are 1/4, 1/2, 1 and 0: a gap is not discounted.
    assert tiny.logged(trainer) == [pytest.approx((1 / 16 + 1 / 4 + 1 + 0) / 4 / 2, abs=1e-5)]


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_two_steps_equal_grpo_written_out_one_episode_at_a_time(kind):
    episodes, other = (GAP, SHORT, ENDS), base(kind, "other", initializer_range=0.2)
    settings = {"num_generations": 3, "per_device_train_batch_size": 3, "max_steps": 2, "num_iterations": 2}
    settings |= {"beta": 0.3, "use_bias_correction_kl": False, "scale_rewards": "none", "epsilon": 0.1}
    trainer = grpo(base(kind), options(*episodes, ref_model=other), **settings, **SGD)
    model = copy.deepcopy(trainer.model)

    def logprobs(model):
        return torch.cat([naive_pass(model, each)[0] for each in episodes])

    old, reference = logprobs(model).detach(), logprobs(model.companions["reference"]).detach()
    advantages = torch.tensor([1, 1, 1, 0, 0.25, 0.25]) - 1.25 / 3
    for step, logged in zip(gradients(trainer), tiny.logged(trainer), strict=True):
        ratio, gap = (logprobs(model) - old).exp(), reference - logprobs(model)
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.9, 1.1) * advantages)
        assert_same_step(model, (0.3 * (gap.exp() - gap - 1) - gain).mean(), step, logged)


@pytest.mark.parametrize("has_critic", [False, True])
@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_two_steps_equal_ppo_written_out_one_episode_at_a_time(kind, has_critic):
    episodes, other = (GAP, SHORT, ENDS), base(kind, "other", initializer_range=0.2)
    given = options(*episodes, rows=ROWS * 3, ref_model=other, value_model=base(kind) if has_critic else None)
    settings = {"gamma": 0.9, "lam": 0.5, "kl_coef": 0.3, "vf_coef": 0.4, "cliprange_value": 100.0}
    trainer = ppo(base(kind), given, per_device_train_batch_size=3, max_steps=2, **settings, **SGD)
    trainer.model.companions._modules.get("critic", trainer.model).head_layers.weight.data.normal_(std=0.2)
    model = copy.deepcopy(trainer.model)
    critic, old, advantages, returns = model.companions._modules.get("critic"), [], [], []
    for episode in episodes:
        logprobs, values = (each.tolist() for each in naive_pass(model, episode, critic))
        reference, following, own = naive_pass(model.companions["reference"], episode)[0].tolist(), 0.0, [0.0]
        for at in reversed(range(len(values))):
            reward = REWARDS[episode.token_ids[0]] * (at == len(values) - 1) - 0.3 * (logprobs[at] - reference[at])
            own.insert(0, reward + 0.9 * following - values[at] + 0.9 * 0.5 * own[0])
            following = values[at]
        old, advantages, returns = (
            old + logprobs,
            advantages + own[:-1],
            returns + list(map(float.__add__, own, values)),
        )
    old, advantages, returns = map(torch.tensor, (old, advantages, returns))
    advantages = (advantages - advantages.mean()) / advantages.std(correction=0)

    for step, logged in zip(gradients(trainer), tiny.logged(trainer), strict=True):
        logprobs, values = map(torch.cat, zip(*(naive_pass(model, each, critic) for each in episodes), strict=True))
        ratio = (logprobs - old).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        assert_same_step(model, (0.4 * (values - returns).square() / 2 - gain).mean(), step, logged)


def assert_same_step(model, loss, found, logged):
    expected = tiny.gradients(model, loss)
    assert logged == pytest.approx(loss.item(), rel=1e-4, abs=1e-4)
    assert tiny.relative_error(found, {name: expected[name] for name in found}) < 1e-4
    torch.optim.SGD(model.parameters(), SGD["learning_rate"]).step()


def test_a_loss_gets_the_samplers_log_probabilities_apart_from_the_trainers():
    trainer = methods.build("reinforce", base(), options(GAP, SHORT, rows=ROWS * 2), max_steps=1)
    expected, batches = naive_pass(trainer.model, GAP)[0].detach(), []
    trainer.loss = lambda batch, policy: batches.append(batch) or Loss(policy.logprobs)
    trainer.train()
    torch.testing.assert_close(batches[0].sampler_logprobs, torch.tensor([[-0.70, -0.71, -0.72], [-0.80, 0, 0]]))
    torch.testing.assert_close(batches[0].old_logprobs[0], expected)


def test_an_engine_gets_the_latest_weights_and_then_its_requests():
    given = options(GAP, SHORT, rows=ROWS * 2)
    (trainer := methods.build("reinforce", base(), given, max_steps=2, temperature=0.7)).train()
    first, requests, second, later = given["rollout_engine"].calls
    assert tiny.relative_error(second, first) > 0
    assert [(each.prompt.ids, each.max_new_tokens, each.temperature) for each in requests] == [(PROMPT, 8, 0.7)] * 2
    assert len({tuple(each.seed) for each in (*requests, *later)}) == 4
    lines = map(json.loads, Path(trainer.args.output_dir, "completions.jsonl").read_text().splitlines())
    assert next(lines)["predict"] == tiny.tokenizer().decode(GAP.token_ids[:-1])


def test_a_rollout_with_gaps_resumes():
    def run(checkpoint=None, **settings):
        given = options(GAP, SHORT, ENDS, rows=ROWS * 3)
        (trainer := ppo(None, given, per_device_train_batch_size=3, **settings)).train(checkpoint)
        return tiny.weights(trainer.model), given["rollout_engine"].calls

    whole, _ = run(save_strategy="steps", save_steps=2)
    resumed, calls = run("out/checkpoint-2", output_dir="resumed")
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert calls == []


@pytest.mark.parametrize(
    ("kind", "trajectories", "message"),
    [
        ("llama", [GAP], "ScriptedEngine returned 1 trajectories for 2 requests"),
        ("llama", [GAP, scripted([70, tiny.VOCABULARY], [1, 1])], "token id 400"),
        ("t5", [GAP, SHORT], "loss_mask can have no gap"),
    ],
)
def test_trajectories_that_cannot_be_trained_on_are_refused(kind, trajectories, message):
    with pytest.raises(ValueError, match=message):
        grpo(base(kind), options(*trajectories), num_generations=2, per_device_train_batch_size=2).train()


@pytest.mark.parametrize("mask", [[1], [0, 0]])
def test_a_trajectory_needs_a_mask_that_fits_and_holds_a_token(mask):
    with pytest.raises(ValueError, match=r"Trajectory's .* must have the same length"):
        scripted([70, 71], mask)
