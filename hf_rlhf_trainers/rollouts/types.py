"""The records of a rollout, from the request for one completion to a batch to train on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

from torch import Tensor

from ..data.batches import TokenBatch
from ..data.chat.messages import Message, message
from ..data.processors.prompt import Prompt
from ..data.records import Content
from ..data.tokenizing import Branch
from ..host import via_host
from ..kernels.cross_entropy import IGNORE_INDEX


class RolloutRequest(NamedTuple):
    """A request to generate one turn. The requests of one `generate` call differ only in their first three fields.

    Attributes:
        prompt: Has the token `ids` to continue, the prompt's `content` as the dataset has it, and the row's other
            `columns`.
        seed: Integers to seed the sampling with, so that a completion does not depend on its batch or process.
        max_new_tokens: The maximum number of tokens to generate.
        temperature: The sampling temperature.
        top_p: This, `top_k`, `min_p` and `repetition_penalty` work as in transformers' `generate`.
        stop_token_ids: Each of these tokens ends a completion, and stays in it as its last token.
        stop_strings: A completion ends with the token that completes one of these strings.
    """

    prompt: Prompt
    seed: Sequence[int]
    max_new_tokens: int
    temperature: float
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop_token_ids: Sequence[int] = ()
    stop_strings: Sequence[str] = ()

    @property
    def is_filtered(self) -> bool:
        """Whether tokens are drawn from another distribution than the policy's at `temperature`."""
        return (self.top_p, self.top_k, self.min_p, self.repetition_penalty) != (1, 0, 0, 1)


@dataclass(frozen=True)
class Trajectory:
    """The tokens that follow a prompt, as a `RolloutEngine` returns them. Each list has one entry for each token.

    Attributes:
        token_ids: The tokens, including the stop token if there is one.
        loss_mask: True at the tokens that the policy generated. The others, such as a tool's result, get no loss.
        logprobs: The engine's log-probabilities, at the request's temperature and before filters such as `top_p`. They
            are ignored outside `loss_mask`. Use exactly 0 for one that is unknown: it is not compared with the
            trainer's.
        stopped: True if it ended at a stop token or string, and False if it reached the length limit.
        entropy: The entropy at each token. Only an engine that sets `matches_trainer` gives it.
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
                "A Trajectory's token_ids, loss_mask and logprobs must have the same length, and loss_mask must be "
                f"true for at least one token; got the lengths {lengths[:3]} and {sum(self.loss_mask)} such tokens."
            )

    def masked(self, values: Sequence[float]) -> list[float]:
        """Those of `values`, one for each token, that lie in `loss_mask`."""
        return list(compress(values, self.loss_mask))

    @property
    def labels(self) -> list[int]:
        """`token_ids` with -100 outside `loss_mask`."""
        return [token if chosen else IGNORE_INDEX for token, chosen in zip(self.token_ids, self.loss_mask, strict=True)]


@dataclass
class Turns:
    """What an episode with tools has besides its tokens.

    Attributes:
        messages: All that follows the prompt: the policy's turns and the tools' results.
        branches: The rows to train on, each turn in the context in which it was sampled. That is one row, unless the
            chat template rewrites earlier turns.
        calls: How many tool calls were answered.
        failures: How many of those answers were errors.
        is_cut: Whether it ends with a call, because a limit left no room for the answer.
    """

    messages: list[Message] = field(default_factory=list)
    branches: list[Branch] = field(default_factory=list)
    calls: int = 0
    failures: int = 0
    is_cut: bool = False


@dataclass
class Episode:
    """A prompt, its trajectory, and what the trainer has found out about it.

    Attributes:
        text: The completion, or its last turn, without its terminator and its `reasoning`.
        joint: What goes between a prompt and this text to make one text of them. An encoder-decoder writes no space.
        measures: Numbers for each token of the loss mask, under the names that a checkpoint has for them.
        rewards: What each reward function gave, which is None for a row that is not its own.
        reward: Their weighted sum, or None if all gave None.
        reasoning: In a conversation, what the policy wrote between the template's special tokens for reasoning.
        turns: If the policy had tools.
        logged_metrics: The names and values that reward functions gave to `log_metric`. A call's first episode has all.
        logged_columns: Its entries in what they gave to `log_extra`.
        logprob_gap: If it was checked, the summed distance of the engine's log-probabilities from the trainer's.
    """

    prompt: Prompt
    trajectory: Trajectory
    text: str
    joint: str
    measures: dict[str, list[float]]
    rewards: list[float | None] = field(default_factory=list)
    reward: float | None = None
    reasoning: str = ""
    turns: Turns | None = None
    logged_metrics: list[tuple[str, float]] = field(default_factory=list)
    logged_columns: dict[str, object] = field(default_factory=dict)
    logprob_gap: float | None = None

    @property
    def length(self) -> int:
        """The number of tokens that the policy chose."""
        return sum(self.trajectory.loss_mask)

    @property
    def completion(self) -> Content:
        """The completion in the prompt's form: text, or a list of messages."""
        if isinstance(self.prompt.content, str):
            return self.text
        return [message("assistant", self.text, self.reasoning)] if self.turns is None else self.turns.messages

    @property
    def with_prompt(self) -> Content:
        """The prompt with any earlier turns, and the completion's `text`."""
        prompt = self.prompt.content
        if not isinstance(prompt, str):
            earlier = [] if self.turns is None else self.turns.messages[:-1]
            return [*prompt, *earlier, message("assistant", self.text)]
        return prompt + ("" if prompt[-1:].isspace() else self.joint) + self.text

    @property
    def kl(self) -> float:
        """The completion's log-ratio to the reference, whose mean over samples is the KL divergence, in nats."""
        return sum(self.measures["log_probs"]) - sum(self.measures["reference_log_probs"])


class RolloutShape(NamedTuple):
    """How large a rollout is, and how it is trained on.

    Attributes:
        group_size: The number of completions for each prompt.
        mini_batches: The number of optimizer steps in one pass over the rollout.
        epochs: The number of passes over the rollout.
    """

    group_size: int = 1
    mini_batches: int = 1
    epochs: int = 1

    @property
    def is_on_policy(self) -> bool:
        """Whether a rollout is used for only one update, so that all probability ratios are 1."""
        return self.mini_batches == self.epochs == 1


@dataclass(frozen=True)
class Rollout:
    """The sampled episodes of all processes, on the CPU, as `advantages` gets them. A prompt's episodes are adjacent.

    Tensors of shape [episodes, tokens] hold only the tokens that the policy generated, left-aligned and padded with 0.
    So prompts and tool results have no column.

    Attributes:
        episodes: Each episode's `prompt`, `trajectory` and completion `text`.
        rewards: [episodes] in fp64. An episode that is not `scored` has the mean of the others.
        scored: [episodes], false where every reward function returned None. Such an episode's advantages are set to 0.
        stopped: [episodes], true where the completion ended before the length limit cut it off.
        loss_mask: [episodes, tokens], false at the padding.
        logprobs: [episodes, tokens] the log-probabilities under the policy that is being trained.
        sampler_logprobs: [episodes, tokens] the log-probabilities that the rollout engine reported.
        reference_logprobs: [episodes, tokens] those under the reference model, if the trainer sets `needs_reference`.
        values: [episodes, tokens] the critic's values, if the trainer sets `needs_values`.
        columns: The trainer's `loss_columns` by name, each [episodes].
    """

    episodes: list[Episode]
    rewards: Tensor
    scored: Tensor
    stopped: Tensor
    loss_mask: Tensor
    logprobs: Tensor
    sampler_logprobs: Tensor
    reference_logprobs: Tensor | None
    values: Tensor | None
    columns: Mapping[str, Tensor]


class Advantages(NamedTuple):
    """What `advantages` returns if a tensor is not enough. Each `RolloutBatch` gets its episodes' part of the tensors.

    Attributes:
        advantages: [episodes, tokens] like the rollout's `loss_mask`.
        returns: [episodes, tokens] the targets for a value loss.
        weights: [episodes, tokens] a weight for each token, for your `loss` to apply.
        metrics: Numbers to log for this rollout, by name.
    """

    advantages: Tensor
    returns: Tensor | None = None
    weights: Tensor | None = None
    metrics: Mapping[str, float] = {}


@dataclass(frozen=True, kw_only=True)
class RolloutBatch(TokenBatch):
    """A `TokenBatch` of some of a rollout's episodes, as the `loss` of an `OnlineTrainer` gets it.

    The tensors below are [episodes, tokens] like `loss_mask`. They date from the rollout, and have no gradient.

    Attributes:
        advantages: What the trainer's `advantages` returned.
        old_logprobs: The policy's log-probabilities at the time of sampling.
        sampler_logprobs: The log-probabilities that the rollout engine reported.
        reference_logprobs: Those under the reference model, if the trainer sets `needs_reference`.
        values: The critic's values, if the trainer sets `needs_values`.
        returns: The `returns` of `Advantages`, if there were any.
        weights: The `weights` of `Advantages`, if there were any.
        importance_weights: Factors that correct for an engine, such as vLLM, whose probabilities differ slightly from
            the trainer's. `corrected` applies them.
        old_entropy: The policy's entropy at the time of sampling, if it was kept.
    """

    advantages: Tensor
    old_logprobs: Tensor
    sampler_logprobs: Tensor
    reference_logprobs: Tensor | None
    values: Tensor | None
    returns: Tensor | None
    weights: Tensor | None
    importance_weights: Tensor | None = None
    old_entropy: Tensor | None = None

    @property
    def counted(self) -> Tensor:
        """[episodes, tokens] the `loss_mask` without the tokens whose `weights` are 0."""
        return self.loss_mask if self.weights is None else via_host(lambda weights: weights > 0, self.weights)

    def corrected(self, losses: Tensor) -> Tensor:
        """Multiply `losses` [episodes, tokens] by the `importance_weights`, if there are any."""
        return losses if self.importance_weights is None else losses * self.importance_weights
