"""Tokenised rows as ordinary right-padded batches."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase, default_data_collator

from ..kernels.cross_entropy import IGNORE_INDEX
from ..losses.preference import ABSENT
from .branches import BRANCH_COUNTS, RESPONSES_BRANCH_LENGTHS, cut, split_branches
from .errors import DataError
from .fields import Row
from .processors.sft import LABEL_MASKS, SOURCE_COLUMN
from .ranking import CUT_COLUMN, LABELS_COLUMN, Ranking
from .ratings import RATINGS_COLUMN, WEIGHT_COLUMN


@dataclass
class _PaddingCollator:
    tokenizer: PreTrainedTokenizerBase | None = None
    _: KW_ONLY
    pad_token_id: int | None = None
    pad_to_multiple_of: int | None = None

    def _pad_id(self) -> int:
        # Padding is told by the mask, never by its id, so any id will do.
        from_tokenizer = (getattr(self.tokenizer, name, None) for name in ("pad_token_id", "eos_token_id"))
        return next(id_ for id_ in (self.pad_token_id, *from_tokenizer, 0) if id_ is not None)

    def _padded(self, rows: Sequence[Sequence[int] | Tensor], value: int) -> Tensor:
        multiple = self.pad_to_multiple_of or 1
        width = -(-max(map(len, rows)) // multiple) * multiple
        batch = torch.full((len(rows), width), value)
        for padded, row in zip(batch, rows, strict=True):
            padded[: len(row)] = torch.as_tensor(row)
        return batch


class PairwiseDataCollator(_PaddingCollator):
    """Pads tokenised pairs, ranked responses, or single responses that are only to be scored.

    A batch of n pairs has `input_ids` and `attention_mask` [2n, width]: first the n chosen rows, then the n rejected
    rows. With more responses, the rows are every example's first response, then every example's second, and so on. The
    other keys are present only when they are needed.

    Args:
        tokenizer: Its pad token, or else its EOS token, is used for padding.
        pad_token_id: The id to pad with, instead of the tokenizer's.
        pad_to_multiple_of: Round the width up to a multiple of this.

    Returns:
        ranks: [n, K] each response's rank, unless all examples are pairs. 0 is best, and -100 fills in where an example
            has fewer than K responses.
        margin: [n], if an example has a margin.
        labels: [rows, width], if the examples have `responses_labels`.
        cut_tokens: [rows] the tokens that truncation removed, if that differs between an example's responses.
        branch_counts: [responses] how many adjacent rows each response has, if a conversation has branches.
        responses_ratings: [rows, attributes], if the examples have ratings.
        responses_weight: [n], if the examples have weights.
    """

    def __call__(self, features: Sequence[Row]) -> dict[str, Tensor]:
        examples = [Ranking.from_row(feature) for feature in features]
        slots = max(len(example.ranks) for example in examples)
        order = [(number, k) for k in range(slots) for number, each in enumerate(examples) if k < len(each.ranks)]
        lengths = [(features[number].get(RESPONSES_BRANCH_LENGTHS) or [None] * slots)[k] for number, k in order]

        def rows_of(responses: list[Sequence[int]]) -> list[Sequence[int]]:
            return [row for response, sizes in zip(responses, lengths, strict=True) for row in cut(response, sizes)]

        rows = rows_of([examples[number].sequences[k] for number, k in order])
        mask = self._padded([[1] * len(row) for row in rows], 0)
        batch = {"input_ids": self._padded(rows, self._pad_id()), "attention_mask": mask}
        if any(feature.get(LABELS_COLUMN) is not None for feature in features):
            if any(feature.get(LABELS_COLUMN) is None for feature in features):
                raise DataError(f"Some rows of the batch have `{LABELS_COLUMN}` and some have none.")
            labels = rows_of([features[number][LABELS_COLUMN][k] for number, k in order])
            batch["labels"] = self._padded(labels, IGNORE_INDEX)
        if len(rows) > len(order):
            batch[BRANCH_COUNTS] = torch.tensor([1 if sizes is None else len(sizes) for sizes in lengths])
        if any(feature.get(CUT_COLUMN) is not None for feature in features):
            cuts = [[0] * slots if feature.get(CUT_COLUMN) is None else feature[CUT_COLUMN] for feature in features]
            batch[CUT_COLUMN] = torch.tensor([int(cuts[number][k]) for number, k in order])
        if any(example.ranks != [0, 1] for example in examples):
            batch["ranks"] = torch.tensor([[*each.ranks, *[ABSENT] * (slots - len(each.ranks))] for each in examples])
        if any(feature.get("margin") is not None for feature in features):
            batch["margin"] = torch.tensor([example.margin for example in examples])
        if all(feature.get(RATINGS_COLUMN) is not None for feature in features):
            batch[RATINGS_COLUMN] = torch.tensor([features[number][RATINGS_COLUMN][k] for number, k in order])
        if all(feature.get(WEIGHT_COLUMN) is not None for feature in features):
            batch[WEIGHT_COLUMN] = torch.tensor([float(feature[WEIGHT_COLUMN]) for feature in features])
        return batch


@dataclass
class SFTDataCollator(_PaddingCollator):
    """Pads rows of `input_ids` and optional `labels` into `input_ids`, `attention_mask` and `labels` [rows, width].

    A row without `labels` is trained on where its `completion_mask` or `assistant_masks` is 1, or without those on all
    its tokens. Only padding positions get the label -100, so an EOS token keeps its label even if it is also the pad
    token. An encoder-decoder's labels have a width of their own. A conversation with `branch_lengths` becomes one row
    for each branch.

    Args:
        tokenizer: Its pad token, or else its EOS token, is used for padding.
        pad_token_id: The id to pad with, instead of the tokenizer's.
        pad_to_multiple_of: Round the width up to a multiple of this.
        label_inputs: If False, rows that have neither labels nor a mask stay without labels, as prompts should.
    """

    _: KW_ONLY
    label_inputs: bool = True

    def __call__(self, features: Sequence[Row]) -> dict[str, Tensor]:
        if not all("input_ids" in feature for feature in features):
            raise DataError(f"SFTDataCollator needs `input_ids` in every row; found {sorted(features[0])}.")
        rows = [self._completed(row) for feature in features for row in split_branches(feature)]
        fills = {"input_ids": self._pad_id(), "decoder_input_ids": self._pad_id(), "labels": IGNORE_INDEX}
        fills |= dict.fromkeys(("attention_mask", "decoder_attention_mask", "position_ids", "token_type_ids"), 0)
        if len({"labels" in row for row in rows}) > 1:
            raise DataError("Some rows of the batch have labels and some have none.")

        flat = [name for name in fills if name in rows[0] and torch.as_tensor(rows[0][name]).dim() == 1]
        batch = {name: self._padded([row.pop(name) for row in rows], fills[name]) for name in flat}
        return {**batch, **default_data_collator(rows)}

    def _completed(self, feature: Row) -> dict[str, Any]:
        row = {name: value for name, value in feature.items() if value is not None and name != SOURCE_COLUMN}
        mask = torch.as_tensor(row.setdefault("attention_mask", [1] * len(row["input_ids"])))
        label_masks = [torch.as_tensor(row.pop(name)) for name in LABEL_MASKS if name in row]
        if "labels" not in row and (self.label_inputs or label_masks):
            row["labels"] = torch.as_tensor(row["input_ids"])
            for kept in (mask, *label_masks) if mask.dim() == 1 else label_masks:
                row["labels"] = row["labels"].masked_fill(kept == 0, IGNORE_INDEX)
        return row
