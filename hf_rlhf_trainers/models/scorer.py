"""Scoring text with a trained reward model."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from ..data.batches import TokenBatch
from ..data.collators import PairwiseDataCollator
from ..data.errors import DataError
from ..data.options import DataOptions
from ..data.preprocess import Preprocessor
from ..data.processors.reward import RewardProcessor, ScoringProcessor, is_prediction
from ..data.ranking import Ranking
from ..data.records import Content
from ..data.rows import RowSource
from ..errors import ScoreError
from ..forward.hooks import exclusively
from ..forward.memory import advising_on_memory
from ..forward.modes import evaluating
from ..forward.paths import ComputePath
from ..forward.readouts.scalar import row_scores, score_readout
from ..forward.runner import ModelRunner
from ..host import to_device
from ..introspection import Model, context_length, row_limits
from ..metrics.output_files import scores_row
from .heads.base import ModelWithHead
from .loading import load_reward_model, load_tokenizer
from .normalization import Normalization
from .options import Loading
from .quantization import is_quantized, keep_4bit_layout

logger = logging.getLogger(__name__)

_BATCHES_AT_A_TIME = 4  # Enough for rows to find neighbours, and few enough for results to come soon.
_MEMORY_REMEDIES = (
    "Set or lower max_tokens_per_forward, or lower batch_size. The scores stay the same.",
    "Load the model in bfloat16, or in 4 bits.",
    "Lower max_length, which cuts rows.",
)


class RewardScorer:
    """Scores texts or conversations, tokenised exactly as `RewardTrainer` tokenises them.

    Several threads may call it; they take turns. A score that is not finite is a `ValueError`.

    Args:
        model: A sequence classifier with one output, a `PeftModel` of one, a `RewardModel` or a value-head model.
        tokenizer: Its tokenizer.
        max_length: Longer inputs lose their start. By default the model's context.
        batch_size: The number of inputs in one forward pass.
        max_tokens_per_forward: A batch that has more tokens runs in several passes.
        fast_path: Compute each distinct token once, where that is exact.
        normalize_reward: Whether to apply the mean and deviation in the model's config. By default as that says.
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
    ) -> None:
        if isinstance(model, ModelWithHead):
            model.check_gives_values()
        elif model.config.num_labels != 1:
            raise ValueError(f"A reward model has one output, and this one has {model.config.num_labels}.")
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
        **model_options: Any,
    ) -> "RewardScorer":
        """Load a full model or an adapter, in our format or another library's. One without a trained head is an error.

        Args:
            name: A saved folder or a Hub name.
            base_model: For an adapter, where its base is, if not where it was during training.
            device: By default the GPU, if there is one.
            max_length: By default what the model was trained with. This and the next four are the constructor's.
            **model_options: Passed to `from_pretrained` of the model. `dtype` and quantisation default to those that
                it was trained with.
        """
        options = {"base_model": base_model, **model_options}
        metadata = Loading.parse(options).folder(name).metadata
        if device is not None and metadata.quantization is not None:  # Quantised weights are placed as they load.
            options.setdefault("device_map", {"": device})
        model = load_reward_model(name, for_training=False, **options).eval()
        if "device_map" not in options and (device is not None or not is_quantized(model)):
            model.to(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        tokenizer = load_tokenizer(name, **options)
        if tokenizer is None:
            raise ValueError(f"{name} holds no tokenizer. Save one there, or call RewardScorer(model, tokenizer).")
        max_length = metadata.max_length if max_length is None else max_length
        settings: dict[str, Any] = {"batch_size": batch_size, "fast_path": fast_path}
        settings["max_tokens_per_forward"] = max_tokens_per_forward
        return cls(model, tokenizer, max_length=max_length, normalize_reward=normalize_reward, **settings)

    def __call__(self, inputs: Iterable[Content]) -> list[float]:
        """Return one score for each whole text, or for each conversation as a list of `role` and `content` dicts."""
        items = [] if isinstance(inputs, str) else list(inputs)
        if isinstance(inputs, str) or any(isinstance(item, Mapping) for item in items):
            raise TypeError("Pass a list of texts or of conversations. To score a single one, put it in a list.")
        processor = RewardProcessor(self.tokenizer, row_limits(self.model, self.tokenizer, self.max_length))
        source = RowSource("The input", [{"text" if isinstance(item, str) else "messages": item} for item in items])
        with exclusively(self.model):  # A fast tokenizer is no safer than the model.
            rows = Preprocessor(processor, keep_every_row=True).apply(source)
            scores = self.score_ids([row["input_ids"] for row in rows])
        for index, score in enumerate(scores):
            _check_finite([score], source, index)
        return scores

    def score_ids(self, ids: list[list[int]]) -> list[float]:
        """Return one score for each list of token ids. They are not cut, and a score need not be finite."""
        # Neighbours share a prefix on the fast path, and a length on the padded one.
        order = sorted(range(len(ids)), key=lambda row: ids[row] if self.compute_path.fast else [len(ids[row])])
        collate, scores = PairwiseDataCollator(self.tokenizer), torch.empty(len(ids))
        with exclusively(self.model), evaluating(self.model), advising_on_memory(lambda: _MEMORY_REMEDIES):
            for start in range(0, len(order), self.batch_size):
                chosen = order[start : start + self.batch_size]
                batch = collate([{"input_ids": ids[row]} for row in chosen])
                inputs = {name: to_device(batch[name], self.model.device) for name in ("input_ids", "attention_mask")}
                scores[chosen] = row_scores(self._runner, TokenBatch(inputs)).cpu()
        return self._normalization()(scores).tolist()

    def _normalization(self) -> Normalization:
        return Normalization.of(self.model.config, self.normalize_reward)


def score_rows(scorer: RewardScorer, source: RowSource, options: DataOptions) -> Iterator[list[dict[str, Any]]]:
    """Yield a result for each row of `source`, in order, a few batches at a time.

    That is a `scores_row`, or for a row of a predictions file the row itself with a `score`.
    """
    processor = ScoringProcessor(scorer.tokenizer, row_limits(scorer.model, scorer.tokenizer, scorer.max_length))
    encoded = Preprocessor(processor, options, keep_every_row=True).encode_rows(source)
    rows = enumerate(zip(map(Ranking.from_row, encoded), source, strict=True))
    for chunk in _chunks(rows, _BATCHES_AT_A_TIME * scorer.batch_size):
        scores, results = iter(scorer.score_ids([ids for _, (ranking, _) in chunk for ids in ranking.sequences])), []
        try:
            for index, (ranking, row) in chunk:
                _check_finite(own := list(islice(scores, len(ranking.ranks))), source, index)
                results.append((row if is_prediction(row) else {}) | scores_row(own, ranking.ranks))
        except ScoreError:
            yield results  # As for a bad row, the output ends just where this one is.
            raise
        yield results


def _check_finite(scores: list[float], source: RowSource, index: int) -> None:
    if not all(map(math.isfinite, scores)):
        raise ScoreError(
            f"{source.place(index)}: the model's score is not finite. Its weights have diverged, or overflow in this "
            "dtype."
        )


def _chunks(rows: Iterable[Any], size: int) -> Iterator[list[Any]]:
    """Lists of up to `size` rows. Those before a bad row still come, so the output ends just where that row is."""
    chunk = []
    try:
        for row in rows:
            chunk.append(row)
            if len(chunk) == size:
                yield chunk
                chunk = []
    except DataError:
        yield chunk
        raise
    yield chunk
