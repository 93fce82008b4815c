"""Rewards for episodes, from functions and reward models."""

import inspect
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from ..data.chat.rendering import working_renderer
from ..data.errors import short
from ..data.fields import LARGEST_FP32
from ..distributed.sharding import has_shards, loading_whole
from ..errors import RewardError
from ..models.loading import load_reward_model
from ..models.quantization import is_quantized
from ..models.scorer import RewardScorer
from ..models.tokenizers import own_tokenizer
from .background import Caller, HungError, in_background, is_async
from .types import Episode


class Rewards:
    """One or several sources of reward, and their weights.

    Args:
        reward_funcs: Each a function `f(prompts, completions, **columns)`, a `RewardScorer`, a classifier or its path.
        weights: One for each. By default all are 1.
        device: Where a classifier is put.
        caller: Runs the functions. Tools use it too, since they may share a client that is tied to its event loop.
        tokenizers: One for each, or None, which for a classifier means its own.
        environment_classes: Those whose `get_reward` is one more source, of weight 1.
        timeout: The seconds that a function may take.

    Attributes:
        names: What each is called in logs and errors.
        weights: One for each name.
        functions: What is called for each name.
    """

    def __init__(
        self,
        reward_funcs: object,
        weights: Sequence[float] | None,
        device: torch.device,
        caller: Caller,
        tokenizers: object = None,
        environment_classes: Sequence[type] = (),
        timeout: float | None = None,
    ) -> None:
        sources = with_tokenizers(reward_funcs, tokenizers)
        if weights is not None and (len(weights) != len(sources) or not all(map(math.isfinite, weights))):
            raise ValueError(
                f"reward_weights must be {len(sources)} finite numbers, one for each of reward_funcs; got {weights}."
            )
        self.weights = [*([1.0] * len(sources) if weights is None else weights), *[1.0] * len(environment_classes)]
        names = [source_name(source) for source in (*(each for each, _ in sources), *environment_classes)]
        self.names = [name if names.count(name) == 1 else f"{name}_{number}" for number, name in enumerate(names)]
        self.functions = [_as_function(*each, device) for each in sources]
        self._caller, self._timeout = caller, timeout
        self.functions += [partial(_environment_rewards, each, self._caller) for each in environment_classes]

    def __call__(self, episodes: Sequence[Episode], context: Mapping[str, object]) -> None:
        """Give the episodes their rewards. A function may also take anything in `context` by its name."""
        if not episodes or not self.names:
            return
        calls = [
            partial(self._results, *each, episodes, context) for each in zip(self.names, self.functions, strict=True)
        ]
        # Coroutines wait side by side, while the others run here in their order.
        started = {at: in_background(calls[at]) for at, each in enumerate(self.functions) if is_async(each)}
        results = [started[at].result() if at in started else call() for at, call in enumerate(calls)]
        for episode, rewards in zip(episodes, zip(*results, strict=True), strict=True):
            weighed = [
                float(weight) * each for weight, each in zip(self.weights, rewards, strict=True) if each is not None
            ]
            episode.rewards, episode.reward = list(rewards), sum(weighed) if weighed else None
        _checked("that reward_weights make of them all", [each.reward for each in episodes], episodes)

    def call(
        self, name: str, function: Callable[..., object], episodes: Sequence[Episode], context: Mapping[str, object]
    ) -> object:
        """What one function returns for the episodes, unchecked."""
        return self._caller(_bound(name, function, episodes, context), self._timeout)

    def _results(
        self, name: str, function: Callable[..., object], episodes: Sequence[Episode], context: Mapping[str, object]
    ) -> list[float | None]:
        if isinstance(function, RewardScorer):
            return _checked(name, _scored(function, episodes), episodes)
        columns: dict[str, list[object]] = {}
        context = {**context, "log_metric": lambda key, value: episodes[0].logged_metrics.append((key, float(value)))}
        context["log_extra"] = lambda column, values: columns.setdefault(column, []).extend(values)
        try:
            result = self.call(name, function, episodes, context)
        except HungError as error:
            raise RewardError(
                f"The reward function {name} hung: it gave {error}. If it is only slow, raise reward_timeout."
            ) from None
        for column, values in columns.items():
            if len(values) != len(episodes):
                raise RewardError(
                    f"The reward function {name} passed {len(values)} values of {column!r} to log_extra; expected one "
                    f"for each of the {len(episodes)} completions."
                )
            for episode, value in zip(episodes, values, strict=True):
                episode.logged_columns[column] = value
        return _checked(name, result, episodes)


def _scored(scorer: RewardScorer, episodes: Sequence[Episode]) -> list[float]:
    # A text keeps the special tokens that its author wrote, but the policy must not forge a turn in it.
    escape = str if (chat := working_renderer(scorer.tokenizer)) is None else chat.escape
    escaped = (replace(each, text=escape(each.text)) if isinstance(each.completion, str) else each for each in episodes)
    return scorer([episode.with_prompt for episode in escaped])


def _environment_rewards(kind: type[Any], caller: Caller, environments: Sequence[Any]) -> list[object]:
    return [caller(each.get_reward) if type(each) is kind else None for each in environments]


def _bound(
    name: str, function: Callable[..., object], episodes: Sequence[Episode], context: Mapping[str, object]
) -> Callable[[], object]:
    """`function` with those arguments that it takes."""
    signature, bound = inspect.signature(function), function.keywords if isinstance(function, partial) else {}
    present = dict.fromkeys(column for episode in episodes for column in episode.prompt.columns)
    texts = {"prompts": [each.prompt.content for each in episodes]}
    texts["completions"] = [own_copy(each.completion) for each in episodes]
    rest = next((each.name for each in signature.parameters.values() if each.kind is each.VAR_KEYWORD), None)
    # What asks for `**columns` may go through them as lists.
    offered = {key: each for key, each in context.items() if rest != "columns" or key in signature.parameters}
    offered |= {column: [own_copy(episode.prompt.columns.get(column)) for episode in episodes] for column in present}
    offered["completion_ids"] = [list(episode.trajectory.token_ids) for episode in episodes]

    def wanted(values: Mapping[str, object]) -> dict[str, object]:
        return {key: values[key] for key in values if key not in bound and (rest or key in signature.parameters)}

    # The first two parameters may have any names, but functions written for TRL take only what they need, by name.
    calls = [(tuple(texts.values()), wanted(offered)), ((), wanted(texts | offered))]
    named, errors = signature.parameters.get("completions"), []
    for by_position, by_name in calls if named is None or named.kind is named.POSITIONAL_ONLY else calls[1:]:
        try:
            signature.bind(*by_position, **by_name)
        except TypeError as error:
            errors.append(error)
        else:
            return partial(function, *by_position, **by_name)
    cause = next((error for error in errors if "missing" in str(error)), errors[0])
    raise RewardError(
        f"The reward function {name} cannot be called: {cause}. The rows' other columns are {short(list(present))}."
    )


def own_copy(value: Any) -> Any:
    """Lists, dicts and sets that a function may change without changing the dataset. Other objects are not copied."""
    if type(value) is dict:
        return {key: own_copy(entry) for key, entry in value.items()}
    return type(value)(map(own_copy, value)) if type(value) in (list, set) else value


def _checked(name: str, result: Any, episodes: Sequence[Episode]) -> list[float | None]:
    is_listed = isinstance(result, list | tuple) or (isinstance(result, np.ndarray) and result.ndim == 1)
    absent = {row for row, each in enumerate(result) if each is None} if is_listed else set()
    try:
        given = [0.0 if each is None else each for each in result] if is_listed else result
        on_host = given.detach().cpu() if isinstance(given, Tensor) else given  # Not every device has fp64.
        rewards = torch.as_tensor(on_host, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise RewardError(f"The reward function {name} returned {short(result)}; expected a list of numbers.") from None
    if rewards.shape != (len(episodes),):
        raise RewardError(
            f"The reward function {name} returned shape {list(rewards.shape)} for {len(episodes)} completions; "
            "expected one number for each."
        )
    for reward, episode in zip(rewards.tolist(), episodes, strict=True):
        if not abs(reward) <= LARGEST_FP32:
            raise RewardError(
                f"The reward function {name} returned {reward} for the completion {short(episode.text)}; expected a "
                "number that is finite in fp32, or None."
            )
    return [None if row in absent else reward for row, reward in enumerate(rewards.tolist())]


def with_tokenizers(reward_funcs: object, tokenizers: object) -> list[tuple[Any, Any]]:
    """Each source with its tokenizer or None. Either argument may be None, one thing or several."""
    sources, given = _listed(reward_funcs), _listed(tokenizers)
    if given and len(given) != len(sources):
        raise ValueError(f"reward_processing_classes must have {len(sources)} entries, one for each of reward_funcs.")
    return list(zip_longest(sources, given))


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def source_name(source: object) -> str:
    """What a function, a model or a model's path is called."""
    source = getattr(source, "name_or_path", "") or source if isinstance(source, nn.Module) else source
    if isinstance(source, str | os.PathLike):
        return os.path.basename(os.path.normpath(source))  # noqa: PTH119
    return getattr(source.func if isinstance(source, partial) else source, "__name__", type(source).__name__)


def _as_function(
    source: object, tokenizer: PreTrainedTokenizerBase | None, device: torch.device
) -> Callable[..., object]:
    if isinstance(source, str | os.PathLike):
        with loading_whole():  # Each process scores its own episodes, outside the distributed backend.
            if tokenizer is None:
                return RewardScorer.from_pretrained(os.fspath(source), device=device)
            source = load_reward_model(os.fspath(source), for_training=False)
    if isinstance(source, nn.Module):
        return _as_scorer(source, tokenizer, device)
    if not callable(source):
        raise TypeError(
            f"reward_funcs cannot take a {type(source).__name__}. Pass a function, a classifier or its path."
        )
    return source


def _as_scorer(model: Any, tokenizer: PreTrainedTokenizerBase | None, device: torch.device) -> RewardScorer:
    if not hasattr(model, "config"):
        raise TypeError(
            f"reward_funcs cannot take a {type(model).__name__}, which is not a classifier. Wrap it in a function "
            "that returns rewards."
        )
    if has_shards(model):
        raise ValueError(
            f"The reward model {source_name(model)} is sharded, but each process needs all of it. Pass its name "
            "instead of the loaded model."
        )
    if (tokenizer := tokenizer or own_tokenizer(model)) is None:
        raise ValueError(f"The reward model {source_name(model)} needs its tokenizer in reward_processing_classes.")
    is_placed = model.device.type != "cpu" or is_quantized(model) or getattr(model, "hf_device_map", None)
    return RewardScorer(model if is_placed else model.to(device), tokenizer)
