"""Scoring text with a trained reward model."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict, overload

import torch
from transformers import PreTrainedTokenizerBase

from ..data.batches import TokenBatch
from ..data.chat.messages import Message
from ..data.collators import PairwiseDataCollator
from ..data.preprocess import Preprocessor
from ..data.processors.reward import RewardProcessor
from ..data.ranking import Ranking, common_start
from ..data.records import Content
from ..data.rows import RowSource
from ..data.selection import best_first
from ..errors import ScoreError
from ..forward.hooks import exclusively
from ..forward.memory import advising_on_memory
from ..forward.modes import evaluating
from ..forward.paths import ComputePath
from ..forward.readouts.scalar import row_scores, score_readout
from ..forward.runner import ModelRunner
from ..host import to_device
from ..introspection import Model, context_length, row_limits
from .attributes import Attributes, Weights
from .heads.base import ModelWithHead
from .loading import load_reward_model
from .normalization import Normalization
from .options import Loading
from .pretrained import read_config
from .quantization import is_quantized, keep_4bit_layout
from .tokenizers import load_tokenizer

logger = logging.getLogger(__name__)

_Rated = tuple[list[float], list[dict[str, float]]]
_SHORT_PREFIX = 32  # Fewer shared tokens are not worth a smaller batch.
_MEMORY_REMEDIES = (
    "Set or lower max_tokens_per_forward, or lower batch_size. The scores stay the same.",
    "Load the model in bfloat16, or in 4 bits.",
    "Lower max_length, which cuts rows.",
)


class RankedResponse(TypedDict):
    """A `response` as it was given, its `index` among those given, and its `score`."""

    index: int
    score: float
    response: Content | Message


class RewardScorer:
    """Scores texts or conversations with a reward model, tokenising them exactly as `RewardTrainer` does.

    It is safe to call from several threads, which run one at a time. A score that is not finite raises `ValueError`.

    Args:
        model: A sequence classifier with one output, a `PeftModel` of one, a `RewardModel` or a model with a value
            head. A classifier that was trained on ratings has one output for each attribute, and its score is their
            weighted sum.
        tokenizer: The model's tokenizer.
        max_length: Longer inputs are truncated from the start. By default, the model's context length.
        batch_size: The number of inputs in one forward pass.
        max_tokens_per_forward: Split a batch that has more tokens than this into several forward passes.
        fast_path: Skip padding and compute shared prefixes once, if that gives the same results for this model.
        normalize_reward: Whether to normalise scores with the mean and standard deviation in the model's config. By
            default, the config decides.
        attribute_weights: Weights for the sum of the attributes, in place of the saved ones: by name, or a list with
            one for each attribute.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: PreTrainedTokenizerBase,
        *,
        max_length: int | None = None,
        batch_size: int = 16,
        fast_path: bool = True,
        normalize_reward: bool | None = None,
        max_tokens_per_forward: int | None = None,
        attribute_weights: Weights | None = None,
    ) -> None:
        self._attributes = Attributes.choose((), attribute_weights, saved := Attributes.of(model.config))
        if self._attributes != saved and Normalization.of(model.config, normalize_reward).normalize_reward:
            raise ValueError(
                "The saved mean and standard deviation of the scores were measured with other attribute_weights. "
                "Pass normalize_reward=False, or in the command --no_normalize_reward."
            )
        if isinstance(model, ModelWithHead):
            model.check_gives_values()
        elif model.config.num_labels != 1 and saved is None:
            raise ValueError(f"A reward model must have one output, but this one has {model.config.num_labels}.")
        if batch_size < 1 or (max_length is not None and max_length < 2):
            raise ValueError(f"batch_size must be 1 or more and max_length 2 or more; got {batch_size}, {max_length}.")
        if max_tokens_per_forward is not None and max_tokens_per_forward < 1:
            raise ValueError(f"max_tokens_per_forward must be above 0; got {max_tokens_per_forward}.")
        self.model, self.tokenizer, self.batch_size = model, tokenizer, batch_size
        self.max_length = max_length or context_length(model, tokenizer)
        self.normalize_reward = normalize_reward
        self._normalization()
        keep_4bit_layout(model)  # So that it scores as it did in training.
        self._runner = ModelRunner(model, score_readout(model, tokenizer))
        self._runner.max_tokens = max_tokens_per_forward
        with exclusively(model):
            self.compute_path: ComputePath = self._runner.test_model(model.device, enabled=fast_path)
        if self.compute_path.notice:
            logger.warning(self.compute_path.notice)

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        *,
        base_model: str | Path | None = None,
        device: str | torch.device | None = None,
        max_length: int | None = None,
        batch_size: int = 16,
        fast_path: bool = True,
        normalize_reward: bool | None = None,
        max_tokens_per_forward: int | None = None,
        attribute_weights: Weights | None = None,
        **model_options: Any,
    ) -> "RewardScorer":
        """Load a reward model or an adapter that this package or another library saved. Its head must be trained.

        The arguments that are not listed here are the constructor's.

        Args:
            name: A saved folder or a Hub name.
            base_model: For an adapter, the name or folder of its base model, if that has moved since training.
            device: The device to score on. By default the GPU, if there is one.
            max_length: By default, the value that the model was trained with.
            attribute_weights: This also turns any classifier into a scorer, with its labels as the attributes, as in
                `POSITIVE=1,NEGATIVE=-1`.
            **model_options: Passed to the model's `from_pretrained`. `dtype` and quantisation default to those that it
                was trained with.
        """
        options = {"base_model": base_model, **model_options}
        metadata = Loading.parse(options).folder(name).metadata
        if device is not None and metadata.quantization is not None:  # Quantised weights are placed as they load.
            options.setdefault("device_map", {"": device})
        labels = None if attribute_weights is None else _weighted_labels(name, attribute_weights, options)
        model = load_reward_model(name, for_training=False, attributes=labels, **options).eval()
        if "device_map" not in options and (device is not None or not is_quantized(model)):
            model.to(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        tokenizer = load_tokenizer(name, **options)
        if tokenizer is None:
            raise ValueError(f"{name} holds no tokenizer. Save one there, or call RewardScorer(model, tokenizer).")
        max_length = metadata.max_length if max_length is None else max_length
        settings: dict[str, Any] = {"batch_size": batch_size, "fast_path": fast_path}
        settings |= {"max_tokens_per_forward": max_tokens_per_forward, "attribute_weights": attribute_weights}
        return cls(model, tokenizer, max_length=max_length, normalize_reward=normalize_reward, **settings)

    @property
    def attribute_weights(self) -> dict[str, float]:
        """The attributes that the model predicts, if any, each with its weight in the score."""
        return {} if self._attributes is None else self._attributes.by_name(self._attributes.weights)

    @overload
    def __call__(self, inputs: Iterable[Content], *, return_attributes: Literal[False] = False) -> list[float]:
        """Return one score for each input: a text, or a conversation as a list of `role` and `content` dicts.

        With `return_attributes=True`, return a dict of the predicted ratings for each input instead.
        """

    @overload
    def __call__(self, inputs: Iterable[Content], *, return_attributes: Literal[True]) -> list[dict[str, float]]: ...

    def __call__(self, inputs: Iterable[Content], *, return_attributes: bool = False) -> Sequence[object]:
        """Return one score for each whole text, or for each conversation as a list of `role` and `content` dicts.

        With `return_attributes`, each gets a dict of its predicted ratings instead.
        """
        if return_attributes and self._attributes is None:
            raise ValueError("return_attributes needs a model that was trained on ratings. This one has no attributes.")
        items = [] if isinstance(inputs, str) else list(inputs)
        if isinstance(inputs, str) or any(isinstance(item, Mapping) for item in items):
            raise TypeError("Pass a list of texts or of conversations. To score a single one, put it in a list.")
        source = RowSource("The input", [{"text" if isinstance(item, str) else "messages": item} for item in items])
        scores, attributes = self._score_source(source, self.batch_size)
        return attributes if return_attributes else scores

    def rank(
        self,
        prompt: Content,
        responses: Iterable[Content | Message],
        *,
        tools: Sequence[Mapping[str, object]] | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
    ) -> list[RankedResponse]:
        """Return a dict of `index`, `score` and `response` for each response, best first. Ties keep their order.

        On the fast path, all responses run as one batch, so that the prompt is computed once. Set
        `max_tokens_per_forward` if that takes too much memory.

        Args:
            prompt: A text, or a list of messages.
            responses: Texts, each of which is appended to a text prompt or becomes the assistant's reply to a
                conversation. A reply may also be a list of messages.
            tools: The tool schemas that the chat template shows the model.
            chat_template_kwargs: More keyword arguments for the chat template.
        """
        if isinstance(responses, str | Mapping):
            raise TypeError("Pass a list of responses. To score a single one, put it in a list.")
        items = list(responses)
        shared = {"prompt": prompt, "tools": tools, "chat_template_kwargs": chat_template_kwargs}
        source = RowSource("The responses", [{**shared, "responses": [item]} for item in items])
        scores, _ = self._score_source(source, len(items) if self.compute_path.fast else self.batch_size)
        return [RankedResponse(index=at, score=scores[at], response=items[at]) for at in best_first(scores)]

    def score_ids(self, ids: list[list[int]], batch_size: int | None = None) -> list[float]:
        """Return one score for each list of token ids, without truncating them or checking that scores are finite."""
        return self.rate_ids(ids, batch_size)[0]

    def rate_ids(self, ids: list[list[int]], batch_size: int | None = None) -> _Rated:
        """Like `score_ids`, but also return each row's predicted ratings, if the model has attributes."""
        # Equal rows run once, so that they tie exactly. Neighbours share a prefix, or on the padded path a length.
        rows = sorted(dict.fromkeys(map(tuple, ids)), key=None if self.compute_path.fast else len)
        collate, outputs = PairwiseDataCollator(self.tokenizer), [torch.empty(0)]
        with exclusively(self.model), evaluating(self.model), advising_on_memory(lambda: _MEMORY_REMEDIES):
            for chosen in _batches(rows, batch_size or self.batch_size):
                batch = collate([{"input_ids": list(row)} for row in chosen])
                inputs = {name: to_device(batch[name], self.model.device) for name in ("input_ids", "attention_mask")}
                outputs.append(row_scores(self._runner, TokenBatch(inputs)).cpu())
        places = {row: place for place, row in enumerate(rows)}
        found = torch.cat(outputs)[[places[tuple(row)] for row in ids]]
        if self._attributes is None or not ids:
            return self._normalization()(found).tolist(), [{} for _ in ids]
        ratings = list(map(self._attributes.by_name, found.view(len(ids), -1).tolist()))
        return self._normalization()(self._attributes.reward(found)).tolist(), ratings

    def _score_source(self, source: RowSource, batch_size: int) -> _Rated:
        """A score and any attributes for each row, which has one response."""
        processor = RewardProcessor(self.tokenizer, row_limits(self.model, self.tokenizer, self.max_length))
        with exclusively(self.model):  # A fast tokenizer is no safer than the model.
            rows = Preprocessor(processor, keep_every_row=True).apply(source)
            scores, attributes = self.rate_ids([Ranking.from_row(row).sequences[0] for row in rows], batch_size)
        for index, score in enumerate(scores):
            check_finite([score], source, index)
        return scores, attributes

    def _normalization(self) -> Normalization:
        return Normalization.of(self.model.config, self.normalize_reward)


def check_finite(scores: Iterable[float], source: RowSource, index: int) -> None:
    """Raise a `ScoreError` that names the row, unless all its scores are finite."""
    if not all(map(math.isfinite, scores)):
        raise ScoreError(
            f"{source.place(index)}: the model's score is not finite. Its weights have diverged, or overflow in this "
            "dtype."
        )


def saved_attribute_weights(name: str | Path, **options: Any) -> dict[str, float]:
    """The `attribute_weights` of `RewardScorer.from_pretrained(name, **options)`, without loading its weights."""
    weights = options.get("attribute_weights")
    labels = None if weights is None else _weighted_labels(name, weights, options)
    found = labels or Attributes.choose((), weights, Attributes.of_folder(Loading.parse(options).folder(name)))
    return {} if found is None else found.by_name(found.weights)


def _weighted_labels(name: str | Path, weights: Weights, options: dict[str, Any]) -> Attributes | None:
    """The labels of an ordinary classifier with several outputs, under these weights. None for any other model."""
    loading = Loading.parse(options)
    if Attributes.of_folder(saved := loading.folder(name)) is not None:
        return None
    config = read_config(saved, loading)
    if config.num_labels == 1 or not any(each.endswith("Classification") for each in config.architectures or ()):
        return None
    return Attributes.choose([str(label) for _, label in sorted((config.id2label or {}).items())], weights, None)


def _batches(rows: list[tuple[int, ...]], size: int) -> Iterator[list[tuple[int, ...]]]:
    """Up to `size` neighbours at a time. A batch may be as little as half full if that keeps a prompt in one piece."""
    start = 0
    while len(rows) - start > size:
        ends = range(start + size, start + size // 2, -1)
        end = min(ends, key=lambda end: common_start(rows[end - 1], rows[end]) // _SHORT_PREFIX)
        yield rows[start:end]
        start = end
    if rows:
        yield rows[start:]
