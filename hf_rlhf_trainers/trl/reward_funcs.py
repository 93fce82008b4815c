"""Reward functions and reward models, called as TRL calls them."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..checkpoints.folder import is_name
from ..data.fields import Row
from ..distributed.sharding import has_shards, loading_whole
from ..errors import RewardError
from ..forward.hooks import overriding
from ..forward.modes import evaluating
from ..models.attributes import Attributes
from ..models.heads.base import ModelWithHead
from ..models.loading import load_reward_model
from ..models.quantization import is_quantized
from ..models.scorer import RewardScorer
from ..models.tokenizers import own_tokenizer
from ..rollouts.background import Caller
from ..rollouts.rewards import Rewards, source_name, with_tokenizers
from ..rollouts.types import Episode
from ..trainers.arguments import OnlineArguments, loading_options
from .tokenizing import Content

_SCORED_AT_A_TIME = 16


class TrlRewards(Rewards):
    """A function with `**kwargs` gets every argument by its name, and a NaN means what None does.

    Attributes:
        sources: The functions and the loaded models, followed by a function for each environment that gives rewards.
        tokenizers: One for each of those, which is None for a function.
    """

    def __init__(
        self,
        reward_funcs: object,
        tokenizers: object,
        environment_classes: Sequence[type],
        caller: Caller,
        args: OnlineArguments,
        template_options: Callable[[], Row],
    ) -> None:
        given = with_tokenizers(reward_funcs, tokenizers)
        loaded = [_loaded(source, tokenizer, args) for source, tokenizer in given]
        self._template_options, self._scorers = template_options, dict[object, object]()
        functions = [self._function(*each) for each in loaded]
        tokenizers = [tokenizer for _, tokenizer in loaded]
        super().__init__(functions, args.reward_weights, args.device, caller, tokenizers, environment_classes)
        self.names = [source_name(each) for each in (*(source for source, _ in given), *environment_classes)]
        self.sources = [*(source for source, _ in loaded), *self.functions[len(given) :]]
        self.tokenizers = [*tokenizers, *[None] * len(environment_classes)]
        self.weights: Any = torch.tensor(self.weights, dtype=torch.float32)
        made = zip(self.sources, self.functions, strict=True)
        self._scorers = {source: function for source, function in made if isinstance(function, RewardScorer)}

    def __call__(self, episodes: Sequence[Episode], context: Mapping[str, object]) -> None:
        """Use the `sources` as they are now, since a script may change them."""
        if not len(self.sources) == len(self.tokenizers) == len(self.names) == len(self.weights):
            raise ValueError(
                f"The trainer has {len(self.sources)} reward_funcs, so reward_func_names, reward_weights and "
                "reward_processing_classes each need as many entries."
            )
        self.functions = list(map(self._function, self.sources, self.tokenizers))
        super().__call__(episodes, context)

    def _function(self, source: Any, tokenizer: Any) -> Any:
        if _is_classifier(source):
            return ClassifierReward(source, tokenizer, self._template_options())
        return self._scorers.get(source, source) if isinstance(source, nn.Module) else source

    def call(
        self, name: str, function: Callable[..., object], episodes: Sequence[Episode], context: Mapping[str, object]
    ) -> object:
        def by_name(completions: object, **rest: object) -> object:
            return function(completions=completions, **{key: rest[key] for key in rest if key != "completion"})

        takes_any = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(function).parameters.values())
        result: Any = super().call(name, by_name if takes_any else function, episodes, context)
        try:
            rewards = [None if each is None or math.isnan(each) else float(each) for each in result]
        except (TypeError, ValueError):
            return result  # The check of every result says what is wrong with it.
        if len(rewards) != len(episodes):
            raise RewardError(
                f"The reward function '{name}' returned {len(rewards)} rewards for {len(episodes)} completions."
            )
        return rewards


@dataclass
class ClassifierReward:
    """A classifier's first logit for each prompt with its completion, to which no special token is added.

    One that has learnt ratings here gives their weighted sum instead, as it does everywhere else.

    Attributes:
        template_options: Keywords for its tokenizer's chat template.
    """

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    template_options: Row

    def __call__(self, prompts: Sequence[Content], completions: Sequence[Content]) -> list[float]:
        texts = [self._text(prompt + each) for prompt, each in zip(prompts, completions, strict=True)]  # type: ignore[operator]
        padding = {"padding": True, "padding_side": "right", "add_special_tokens": False, "return_tensors": "pt"}
        scores, attributes = [], Attributes.of(self.model.config)
        with evaluating(self.model), overriding(self.model.config.get_text_config(), use_cache=False):
            for start in range(0, len(texts), _SCORED_AT_A_TIME):
                inputs = self.tokenizer(text=texts[start : start + _SCORED_AT_A_TIME], **padding)
                logits = self.model(**inputs.to(self.model.device)).logits
                scores.append(logits[:, 0] if attributes is None else attributes.reward(logits))
        return torch.cat(scores).tolist()

    def _text(self, content: Content) -> str:
        if isinstance(content, str):
            return content
        return str(self.tokenizer.apply_chat_template(content, tokenize=False, **self.template_options))


def _is_classifier(source: object) -> bool:
    """Whether TRL could call it. Any other model is scored, or refused, as by the top-level trainers."""
    if not isinstance(source, nn.Module) or isinstance(source, ModelWithHead):
        return False
    return hasattr(source, "config") and not has_shards(source)


def _loaded(source: Any, tokenizer: PreTrainedTokenizerBase | None, args: OnlineArguments) -> tuple[Any, Any]:
    """A function as it is; or a classifier on its device, and a tokenizer whose padding it knows."""
    if is_name(source):
        options = {name: value for name, value in loading_options(args).items() if name != "revision"}
        with loading_whole():
            source = load_reward_model(source, for_training=False, **options)
    if not _is_classifier(source):
        return source, tokenizer
    if (tokenizer := tokenizer or own_tokenizer(source)) is None:
        raise ValueError(f"The reward model {source_name(source)} needs its tokenizer in reward_processing_classes.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    source.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    return source if is_quantized(source) or hasattr(source, "hf_device_map") else source.to(args.device), tokenizer
