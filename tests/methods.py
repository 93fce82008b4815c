"""Methods as users write them, on public names alone, and small runs of each."""

import torch
from torch.nn.functional import logsigmoid

from hf_rlhf_trainers import (
    BaseArguments,
    BaseTrainer,
    Loss,
    OnlineArguments,
    OnlineTrainer,
    PreferenceTrainer,
    SFTArguments,
    SFTTrainer,
)

from . import online, tiny


class ReinforceTrainer(OnlineTrainer):
    def advantages(self, rollout):
        return (rollout.rewards - rollout.rewards.mean())[:, None] * rollout.loss_mask

    def loss(self, batch, policy):
        return Loss(-policy.logprobs * batch.advantages, metrics={"surprise": -policy.logprobs})


class WeightedPreferenceTrainer(PreferenceTrainer):
    needs_reference = False
    loss_columns = ("weight",)

    def loss(self, batch, outputs):
        chosen, rejected = batch.pair(outputs.log_probs / outputs.lengths)
        return Loss(-batch.columns["weight"] * logsigmoid(chosen - rejected), {"gap": chosen - rejected})


class LogRatioTrainer(PreferenceTrainer):
    def loss(self, batch, outputs):
        chosen, rejected = batch.pair(outputs.log_probs - outputs.reference_log_probs)
        return Loss((chosen - rejected - 1).square())


class WeightedTokenTrainer(BaseTrainer):
    loss_columns = ("weight",)

    def loss(self, batch, policy):
        return Loss(-batch.columns["weight"][:, None] * policy.logprobs)


class ConfidentTrainer(SFTTrainer):
    def loss(self, batch, policy):
        return Loss(-torch.sqrt(1 - policy.logprobs) * policy.logprobs + 0.5 * policy.entropy)


def weighted(rows):
    return [{**row, "weight": 0.5 + number % 3} for number, row in enumerate(rows)]


METHODS = {
    "reinforce": (ReinforceTrainer, OnlineArguments, online.PROMPTS),
    "weighted_preference": (WeightedPreferenceTrainer, BaseArguments, weighted(online.preferences(12))),
    "log_ratio": (LogRatioTrainer, BaseArguments, online.preferences(12)),
    "weighted_token": (WeightedTokenTrainer, BaseArguments, weighted(tiny.completions(12))),
    "confident": (ConfidentTrainer, SFTArguments, tiny.completions(12)),
}
SGD = {"optim": "sgd", "learning_rate": 0.05, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}


def build(name, model="base", options=None, arguments=tiny.arguments, **settings):
    trainer_class, arguments_class, rows = METHODS[name]
    options = {"train_dataset": rows, "eval_dataset": rows[:5], **(options or {})}
    if name == "reinforce":
        options, settings = {"reward_funcs": online.letters, **options}, {"max_completion_length": 8, **settings}
    return trainer_class(model, arguments(arguments_class, **{"max_steps": 3, **settings}), **options)


def results(backend):
    """Each method's losses and evaluation, from one process if there is no `backend`, and otherwise from one of two."""
    from .distributed import backends

    def arguments(arguments_class, **settings):
        return backends.arguments(backend, arguments_class, **settings)

    found = {}
    for name in METHODS:
        trainer = build(name, arguments=arguments, per_device_train_batch_size=2 if backend else 4)
        trainer.train()
        found[name] = [*tiny.logged(trainer), trainer.evaluate()["eval_loss"], trainer.compute_path.fast]
    return found
