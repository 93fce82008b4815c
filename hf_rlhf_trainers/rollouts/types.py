"""The records of a rollout, from the request for one completion to a batch to train on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

from torch import Tensor

from ..data.batches import TokenBatch
from ..data.processors.prompt import Prompt
from ..data.records import Content


class RolloutRequest(NamedTuple):
    """One completion to sample.

    Attributes:
        prompt: Has the token `ids`, the `content` as the dataset has it, and the row's other `columns`.
        seed: Whole numbers that decide the completion, whichever batch or process it is in.
        max_new_tokens: Its greatest length.
        temperature: What logits are divided by.
    """

    prompt: Prompt
    seed: Sequence[int]
    max_new_tokens: int
    temperature: float


@dataclass(frozen=True)
class Trajectory:
    """What follows a prompt. Each list has an entry for each token.

    Attributes:
        token_ids: With the stop token, if there is one.
        loss_mask: True at the tokens that the policy chose. The others, such as a tool's answer, are only read.
        logprobs: The sampler's, at the request's temperature. Outside `loss_mask` they are ignored.
        stopped: Whether it ends in a terminator, and not at the length limit.
        entropy: That of the sampler's distributions, from an engine that `matches_trainer`.
    """

    token_ids: list[int]
    loss_mask: list[bool]
    logprobs: list[float]
    stopped: bool
    entropy: list[float] | None = None

    def __post_init__(self) -> None:
        vars(self).update(token_ids=[*map(int, self.token_ids)], logprobs=[*map(float, self.logprobs)])
        lists = (self.token_ids, self.loss_mask, self.logprobs, self.entropy)
        lengths = [len(each) for each in lists if each is not None]
        if len(set(lengths)) > 1 or not any(self.loss_mask):
            raise ValueError(
                "A Trajectory needs as many entries in loss_mask and logprobs as in token_ids, and a token in its "
                f"loss_mask; got {lengths[:3]} entries and {sum(self.loss_mask)} such tokens."
            )

    def masked(self, values: Sequence[float]) -> list[float]:
        """Those of `values`, one for each token, that lie in `loss_mask`."""
        return list(compress(values, self.loss_mask))


@dataclass
class Episode:
    """A prompt, its trajectory, and what the trainer has found out about it.

    Attributes:
        text: The completion, without its terminator and its `reasoning`.
        joint: What goes between a prompt and this text to make one text of them. An encoder-decoder writes no space.
        measures: Numbers for each token of the loss mask, under the names that a checkpoint has for them.
        rewards: What each reward function gave.
        reward: Their weighted sum.
        reasoning: In a conversation, what the policy wrote between the template's special tokens for reasoning.
    """

    prompt: Prompt
    trajectory: Trajectory
    text: str
    joint: str
    measures: dict[str, list[float]]
    rewards: list[float] = field(default_factory=list)
    reward: float = 0.0
    reasoning: str = ""

    @property
    def completion(self) -> Content:
        """The completion in the prompt's form: text, or one message in a list."""
        if isinstance(self.prompt.content, str):
            return self.text
        reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return [{"role": "assistant", "content": self.text, **reasoning}]

    @property
    def with_prompt(self) -> Content:
        """The prompt with its completion's `text`."""
        prompt = self.prompt.content
        if not isinstance(prompt, str):
            return [*prompt, {"role": "assistant", "content": self.text}]
        return prompt + ("" if prompt[-1:].isspace() else self.joint) + self.text

    @property
    def kl(self) -> float:
        """The completion's log-ratio to the reference, whose mean over samples is the KL divergence, in nats."""
        return sum(self.measures["log_probs"]) - sum(self.measures["reference_log_probs"])


class RolloutShape(NamedTuple):
    """The completions for each prompt, the optimizer steps that a rollout holds, and how often it is trained on."""

    group_size: int = 1
    mini_batches: int = 1
    epochs: int = 1

    @property
    def is_on_policy(self) -> bool:
        """Whether every update is of the very policy that sampled, so that its probability ratios are 1."""
        return self.mini_batches == self.epochs == 1


@dataclass(frozen=True)
class Rollout:
    """All processes' episodes, on the CPU. Those of one prompt are neighbours.

    Attributes:
        episodes: Their prompts, trajectories and texts.
        rewards: [episodes] in fp64.
        stopped: [episodes] whether each ended by itself.
        loss_mask: [episodes, the most chosen tokens]. Each row has its chosen tokens from column 0 on, without gaps.
        logprobs: Like `loss_mask`, under the policy that is trained. Padding holds 0 here and below.
        sampler_logprobs: The same as the engine gave them.
        reference_logprobs: The same under the reference, if the trainer `needs_reference`.
        values: The critic's, if the trainer `needs_values`.
        columns: The trainer's `loss_columns`, [episodes] each.
    """

    episodes: list[Episode]
    rewards: Tensor
    stopped: Tensor
    loss_mask: Tensor
    logprobs: Tensor
    sampler_logprobs: Tensor
    reference_logprobs: Tensor | None
    values: Tensor | None
    columns: Mapping[str, Tensor]


class Advantages(NamedTuple):
    """A rollout's `advantages`, with `returns` and `weights` of the same shape for its batches, and what to log."""

    advantages: Tensor
    returns: Tensor | None = None
    weights: Tensor | None = None
    metrics: Mapping[str, float] = {}


@dataclass(frozen=True, kw_only=True)
class RolloutBatch(TokenBatch):
    """Some of a rollout's episodes. Each field here is like `loss_mask`, and is as the rollout had it.

    `old_logprobs` are the `Rollout`'s `logprobs`. The others have the names of `Rollout` and of `Advantages`.
    """

    advantages: Tensor
    old_logprobs: Tensor
    sampler_logprobs: Tensor
    reference_logprobs: Tensor | None
    values: Tensor | None
    returns: Tensor | None
    weights: Tensor | None
