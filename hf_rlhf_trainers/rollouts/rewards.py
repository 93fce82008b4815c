"""Rewards for episodes, from functions and reward models."""

import inspect
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from ..data.chat.rendering import working_renderer
from ..data.errors import short
from ..data.fields import LARGEST_FP32
from ..distributed.sharding import loading_whole
from ..errors import RewardError
from ..models.scorer import RewardScorer
from .types import Episode


class Rewards:
    """One or several sources of reward, and their weights.

    Args:
        reward_funcs: Each a function `f(prompts, completions, **columns)`, a `RewardScorer` or a reward model's path.
        weights: One for each. By default all are 1.
        device: Where a reward model that is given by its path is put.

    Attributes:
        names: What each is called in logs and errors.
        weights: [sources].
    """

    def __init__(self, reward_funcs: object, weights: Sequence[float] | None, device: torch.device) -> None:
        sources = list(reward_funcs) if isinstance(reward_funcs, list | tuple) else [reward_funcs]
        if reward_funcs is None or not sources:
            raise ValueError(
                "Pass reward_funcs: a function f(prompts, completions), a RewardScorer or a reward model's path."
            )
        if weights is not None and (len(weights) != len(sources) or not all(map(math.isfinite, weights))):
            raise ValueError(
                f"reward_weights must be {len(sources)} finite numbers, one for each of reward_funcs; got {weights}."
            )
        self.weights = torch.tensor([1.0] * len(sources) if weights is None else weights, dtype=torch.float64)
        names = [_name(source) for source in sources]
        self.names = [name if names.count(name) == 1 else f"{name}_{number}" for number, name in enumerate(names)]
        self._functions = [_as_function(source, device) for source in sources]

    def __call__(self, episodes: Sequence[Episode]) -> Tensor:
        """[episodes, sources] the unweighted rewards, in fp64."""
        if not episodes:
            return torch.empty(0, len(self.names), dtype=torch.float64)
        sources = zip(self.names, self._functions, strict=True)
        parts = [_checked(name, _called(name, function, episodes), episodes) for name, function in sources]
        rewards = torch.stack(parts, 1)
        _checked("that reward_weights make of them all", rewards @ self.weights, episodes)
        return rewards


def _called(name: str, function: Callable[..., object], episodes: Sequence[Episode]) -> object:
    if isinstance(function, RewardScorer):
        # A text keeps the special tokens that its author wrote, but the policy must not forge a turn in it.
        escape = str if (chat := working_renderer(function.tokenizer)) is None else chat.escape
        escaped = (
            replace(each, text=escape(each.text)) if isinstance(each.completion, str) else each for each in episodes
        )
        return function([episode.with_prompt for episode in escaped])
    signature, bound = inspect.signature(function), function.keywords if isinstance(function, partial) else {}
    present = dict.fromkeys(column for episode in episodes for column in episode.prompt.columns)
    texts = {"prompts": [each.prompt.content for each in episodes]}
    texts["completions"] = [each.completion for each in episodes]
    offered = {column: [_own_copy(episode.prompt.columns.get(column)) for episode in episodes] for column in present}
    offered["completion_ids"] = [list(episode.trajectory.token_ids) for episode in episodes]
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())

    def wanted(values: Mapping[str, object]) -> dict[str, object]:
        return {key: values[key] for key in values if key not in bound and (takes_any or key in signature.parameters)}

    # The first two parameters may have any names, but functions written for TRL take only what they need, by name.
    calls = [(tuple(texts.values()), wanted(offered)), ((), wanted(texts | offered))]
    named, errors = signature.parameters.get("completions"), []
    for by_position, by_name in calls if named is None or named.kind is named.POSITIONAL_ONLY else calls[1:]:
        try:
            signature.bind(*by_position, **by_name)
        except TypeError as error:
            errors.append(error)
        else:
            return function(*by_position, **by_name)
    cause = next((error for error in errors if "missing" in str(error)), errors[0])
    raise RewardError(
        f"The reward function {name} cannot be called: {cause}. The rows' other columns are {short(list(present))}."
    )


def _own_copy(value: object) -> object:
    """Lists, dicts and sets that a function may change without changing the dataset. Other objects are not copied."""
    if type(value) is dict:
        return {key: _own_copy(entry) for key, entry in value.items()}
    return type(value)(map(_own_copy, value)) if isinstance(value, list | set) and type(value) in (list, set) else value


def _checked(name: str, result: object, episodes: Sequence[Episode]) -> Tensor:
    try:
        on_host = result.detach().cpu() if isinstance(result, Tensor) else result  # Not every device has fp64.
        rewards = torch.as_tensor(on_host, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise RewardError(f"The reward function {name} returned {short(result)}; expected a list of numbers.") from None
    if rewards.shape != (len(episodes),):
        raise RewardError(
            f"The reward function {name} returned shape {list(rewards.shape)} for {len(episodes)} completions."
        )
    for reward, episode in zip(rewards.tolist(), episodes, strict=True):
        if not abs(reward) <= LARGEST_FP32:
            raise RewardError(
                f"The reward function {name} returned {reward} for the completion {short(episode.text)}; expected a "
                "number that is finite in fp32."
            )
    return rewards


def _name(source: object) -> str:
    if isinstance(source, str | os.PathLike):
        return os.path.basename(os.path.normpath(source))  # noqa: PTH119
    return getattr(source.func if isinstance(source, partial) else source, "__name__", type(source).__name__)


def _as_function(source: object, device: torch.device) -> Callable[..., object]:
    if isinstance(source, str | os.PathLike):
        with loading_whole():  # Each process scores its own episodes, outside the distributed backend.
            source = RewardScorer.from_pretrained(os.fspath(source), device=device)
    if isinstance(source, nn.Module) or not callable(source):
        raise TypeError(
            f"reward_funcs cannot take a {type(source).__name__}. For a model, pass RewardScorer(model, tokenizer)."
        )
    return source
