"""The rows of distillation: prompts to sample for, given text, or both."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from ...data.processors.base import Limits
from ...data.processors.distillation import DistillationProcessor
from ...data.processors.prompt import Prompt, PromptProcessor
from ...data.processors.sft import SFTProcessor
from ...introspection import Model, is_encoder_decoder, row_limits
from ...kernels.cross_entropy import IGNORE_INDEX
from ...rollouts.actor import Actor, Seeds
from ...rollouts.types import Episode, Trajectory
from ..arguments import DistillationArguments, keywords
from .data_kinds import PromptPipeline
from .model_setup import Policy
from .pipeline import Split


class DistillationPipeline(PromptPipeline):
    """Prompts, which bring their text along unless `lmbda` is 1. Predictions are always sampled.

    Attributes:
        always_samples: Whether no row's text is read, whatever `lmbda` is.
    """

    always_samples = False
    args: DistillationArguments

    def processor(self, model: Model, split: Split, is_file: bool) -> PromptProcessor:
        if self.always_samples or self.args.lmbda == 1 or split == "test":
            return super().processor(model, split, is_file)
        tokenizer, limits, is_seq2seq = self.tokenizer_for(model), self.limits(model), is_encoder_decoder(model)
        text = SFTProcessor(tokenizer, limits, encoder_decoder=is_seq2seq, train_on=self.options.train_on)
        options = keywords(self.args, "chat_template_kwargs")
        return DistillationProcessor(text, self.args.lmbda, self.args.max_completion_length, options)

    def limits(self, model: Model) -> Limits:
        """A row must also fit a teacher whose positions end."""
        limits = super().limits(model)
        ends = (row_limits(each, None, None).positions for each in cast(Policy, model).companions.values())
        if (end := min(filter(None, (limits.positions, *ends)), default=None)) is None:
            return limits
        return replace(limits, max_length=self.args.max_length or min(limits.max_length or end, end), positions=end)


def sample_or_replay(actor: Actor, prompts: Sequence[Prompt], seeds: Seeds, share: float) -> list[Episode]:
    """An episode for each prompt. One that has its own text is sampled for only with the chance `share`."""
    # The draw is from a stream of its own, or it would decide the first token too.
    draws = (np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[0])).random() for seed in seeds)
    rows = [row for row, draw in enumerate(draws) if draw < share or not prompts[row].branches]
    played = actor([replace(prompts[row], branches=()) for row in rows], [seeds[row] for row in rows])
    sampled = dict(zip(rows, played, strict=True))
    return [sampled[row] if row in sampled else _replay(actor, prompt) for row, prompt in enumerate(prompts)]


def _replay(actor: Actor, prompt: Prompt) -> Episode:
    ids = [label for branch in prompt.branches for label in branch.labels if label != IGNORE_INDEX]
    unknown = [0.0] * len(ids)
    measures = {"sampler_log_probs": unknown, "log_probs": unknown, "entropy": []}
    return Episode(
        prompt, Trajectory(ids, [True] * len(ids), unknown, stopped=True), actor.reader.text(ids), "", measures
    )
