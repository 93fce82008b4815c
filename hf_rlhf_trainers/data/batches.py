"""Taking a collated batch apart again."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..kernels.cross_entropy import IGNORE_INDEX
from ..losses.preference import ABSENT
from .collators import SFTDataCollator
from .prefixes import shared_start
from .processors.sft import SOURCE_COLUMN, Source
from .ranking import CUT_COLUMN
from .truncation import split_at_answer


@dataclass
class SourceCarrier:
    """Keeps each row's `Source` away from `collator`, and with `carry` puts it into the batch as a list."""

    collator: Callable[..., Any]
    carry: bool

    def __call__(self, features: Sequence[Any]) -> Any:
        if not all(isinstance(feature, Mapping) and SOURCE_COLUMN in feature for feature in features):
            return self.collator(features)
        batch = self.collator([{key: row[key] for key in row if key != SOURCE_COLUMN} for row in features])
        return {**batch, SOURCE_COLUMN: [row[SOURCE_COLUMN] for row in features]} if self.carry else batch


def batch_ranks(batch: Mapping[str, Any]) -> Tensor:
    """[examples, K] the ranks of a batch like `PairwiseDataCollator`'s. Without `ranks`, it holds pairs."""
    if not {"input_ids", "attention_mask"} <= batch.keys():
        raise ValueError(f"A batch needs input_ids and attention_mask, chosen rows first; this one has {list(batch)}.")
    rows = len(batch["input_ids"])
    if "ranks" in batch:
        return batch["ranks"]
    if rows % 2:
        raise ValueError(f"A batch of pairs has n chosen rows and then n rejected rows; this one has {rows} rows.")
    return torch.arange(2, device=batch["input_ids"].device).repeat(rows // 2, 1)


def by_example(values: Tensor, ranks: Tensor) -> Tensor:
    """Rearrange one value for each batch row, [rows], like `ranks` [examples, K], with -100 for absent responses."""
    return values.new_full(ranks.T.shape, ABSENT).masked_scatter(ranks.T != ABSENT, values).T.contiguous()


def response_batch(batch: Mapping[str, Any], encoder_decoder: bool) -> dict[str, Tensor]:
    """A batch like `PairwiseDataCollator`'s as `input_ids`, `attention_mask`, and `labels` on what is scored."""
    ranks, input_ids, real = batch_ranks(batch), batch["input_ids"], real_tokens(batch)
    if unknown := sorted(
        batch.keys() - {"input_ids", "attention_mask", "labels", "completion_mask", "ranks", "margin", CUT_COLUMN}
    ):
        raise ValueError(f"The batch holds {', '.join(unknown)}, which the trainer would not read.")
    inputs = {"input_ids": input_ids, "attention_mask": batch["attention_mask"]}
    if encoder_decoder:
        if "labels" not in batch:
            raise ValueError("An encoder-decoder needs each row's prompt as input_ids, and its response as labels.")
        return inputs | {"labels": batch["labels"]}

    labels, position = batch.get("labels", input_ids), real.cumsum(1)
    scored = real & (position > 1)  # Nothing predicts a row's first token.
    if "completion_mask" in batch:
        scored &= batch["completion_mask"] != 0
    elif "labels" not in batch:
        rows, example = _rows(input_ids, real), (ranks.T != ABSENT).nonzero()[:, 1]
        groups: list[list[list[int]]] = [[] for _ in range(len(ranks))]
        for row, number in zip(rows, example.tolist(), strict=True):
            groups[number].append(row)
        starts = list(map(shared_start, groups))
        scored &= position > position.new_tensor(starts)[example, None]
    return inputs | {"labels": labels.masked_fill(~scored, IGNORE_INDEX)}


def row_digests(batch: Mapping[str, Tensor], encoder_decoder: bool) -> list[int]:
    """For each row of a `response_batch`, 64 bits that depend on its tokens and labels, and not on its padding."""
    real = real_tokens(batch)
    labels = _rows(batch["labels"], batch["labels"] != IGNORE_INDEX if encoder_decoder else real)
    contents = (repr(row).encode() for row in zip(_rows(batch["input_ids"], real), labels, strict=True))
    return [int.from_bytes(hashlib.blake2b(each, digest_size=8).digest(), signed=True) for each in contents]


def real_tokens(batch: Mapping[str, Any]) -> Tensor:
    """[rows, width], true where `input_ids` is not padding."""
    mask = batch.get("attention_mask")
    if mask is None or mask.shape != batch["input_ids"].shape:
        return torch.ones_like(batch["input_ids"], dtype=torch.bool)
    return mask != 0


def labels_stand_apart(batch: Mapping[str, Any], compare_ids: bool) -> bool:
    """Whether a decoder's `input_ids` are prompts alone and its `labels` the answers, as some scripts evaluate."""
    input_ids, labels = batch["input_ids"], batch["labels"]
    if input_ids.shape != labels.shape:
        return True
    return compare_ids and bool(((labels != input_ids) & (labels != IGNORE_INDEX) & real_tokens(batch)).any())


def join_labels(batch: Mapping[str, Any]) -> dict[str, Tensor]:
    """Append labels that stand apart to their prompts, giving a batch that can be teacher-forced."""
    prompts, answers = (
        _rows(batch["input_ids"], real_tokens(batch)),
        _rows(batch["labels"], batch["labels"] != IGNORE_INDEX),
    )
    pairs = zip(prompts, answers, strict=True)
    rows = [{"input_ids": prompt + answer, "labels": [IGNORE_INDEX] * len(prompt) + answer} for prompt, answer in pairs]
    return {name: tensor.to(batch["input_ids"].device) for name, tensor in SFTDataCollator()(rows).items()}


def batch_sources(batch: Mapping[str, Any], encoder_decoder: bool) -> list[Source]:
    """Each row's prompt and answer, unpadded. A decoder's answer is its last run of labels, and may be empty."""
    real, labels = real_tokens(batch), batch.get("labels")
    rows = _rows(batch["input_ids"], real)
    if labels is None:
        parts: Iterable[tuple[list[int], list[int]]] = ((row, []) for row in rows)
    elif encoder_decoder:
        parts = zip(rows, _rows(labels, labels != IGNORE_INDEX), strict=True)
    else:
        parts = map(split_at_answer, rows, _rows(labels, real))
    return [
        Source(prompt_ids=prompt, answer_ids=answer, prompt=None, label=None, stop=None) for prompt, answer in parts
    ]


def _rows(values: Tensor, keep: Tensor) -> list[list[int]]:
    return [list(compress(row, kept)) for row, kept in zip(values.tolist(), keep.tolist(), strict=True)]
