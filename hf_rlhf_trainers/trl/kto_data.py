"""Rows as TRL's `KTOTrainer` unpairs, tokenises, shuffles, mismatches and cuts them."""

from collections.abc import Mapping, Sequence
from functools import partial

import datasets
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..data.batches import TOKEN_INPUTS
from ..data.errors import DataError
from ..data.fields import Row
from ..data.processors.feedback import LABEL_COLUMN, read_label
from ..host import on_host, to_device
from ..kernels.cross_entropy import IGNORE_INDEX
from ..trainers.components.pipeline import Split
from .dpo_data import PairCollator, PairPipeline, divided_ids, with_prompt
from .rows import Dataset, as_lists, first_row, mapped
from .tokenizing import RowTokenizer

_SIDES = ("chosen", "rejected")
_IDS = ("prompt_ids", "completion_ids")
_PREFIXES = ("", "KL_")
_TENSORS = ("input_ids", "attention_mask", "completion_mask")
_BEST_BALANCE = (1, 1.33)  # Equation 8 of the paper.


class UnpairedCollator(PairCollator):
    """Gives `input_ids`, `attention_mask` and `completion_mask` [n, width], cut to `max_length`, and `label` [n].

    Rows with `KL_completion_ids` give the first three again, with the prefix `KL_`.
    """

    def __call__(self, features: Sequence[Row]) -> dict[str, Tensor]:
        batch: dict[str, Tensor] = {}
        for prefix in (each for each in _PREFIXES if f"{each}completion_ids" in features[0]):
            padded = self.pad([(row["prompt_ids"], row[f"{prefix}completion_ids"]) for row in features])
            batch |= {prefix + name: each for name, each in padded.items()}
        return batch | {LABEL_COLUMN: torch.tensor([read_label(row) for row in features])}


def check_keys(inputs: Mapping[str, Tensor]) -> None:
    """Raise for any that `UnpairedCollator` does not give."""
    if unknown := sorted(inputs.keys() - {LABEL_COLUMN, *(prefix + name for prefix in _PREFIXES for name in _TENSORS)}):
        raise ValueError(
            f"The batch holds {', '.join(unknown)}, which the trainer would not read. Remove that from what the "
            "data_collator returns, or pop it in your compute_loss."
        )


def as_one_batch(inputs: Mapping[str, Tensor], with_mismatched: bool) -> dict[str, Tensor]:
    """A batch like `UnpairedCollator`'s as `FeedbackBatch` takes it, so that its two halves share their prompts."""
    prefixes = _PREFIXES[: 1 + with_mismatched]
    needed = [*(prefix + name for prefix in prefixes for name in _TENSORS), LABEL_COLUMN]
    if not {*needed} <= inputs.keys():
        raise ValueError(f"A batch needs {', '.join(needed)}; this one has {list(inputs)}.")
    width = max(inputs[f"{prefix}input_ids"].shape[1] for prefix in prefixes)
    ids, mask, is_scored = (
        torch.cat([pad(each := on_host(inputs[prefix + name]), (0, width - each.shape[1])) for prefix in prefixes])
        for name in _TENSORS
    )
    is_scored = (is_scored != 0) & (mask.cumsum(1) > 1)  # Nothing predicts a row's first token.
    joined = zip(TOKEN_INPUTS, (ids, mask, ids.masked_fill(~is_scored, IGNORE_INDEX)), strict=True)
    device = inputs["input_ids"].device
    return {LABEL_COLUMN: inputs[LABEL_COLUMN], **{name: to_device(each, device) for name, each in joined}}


class UnpairedPipeline(PairPipeline):
    """Gives rows `prompt_ids` and `completion_ids`, and for the `kto` loss their neighbour's as `KL_completion_ids`."""

    collator_class = UnpairedCollator

    def prepare(self, dataset: Dataset, split: Split) -> Dataset:
        args, dataset = self.args, self.with_room(self._tokenized(as_lists(dataset)), split)
        if split == "train" and isinstance(dataset, datasets.Dataset):
            dataset = dataset.shuffle(seed=args.seed)  # Once, since batches are then taken in order.
            self._advise_on_weights([read_label({LABEL_COLUMN: each}) for each in dataset[LABEL_COLUMN]])
        if args.loss_type != "kto":
            return dataset
        return mapped(dataset, _rotated, args, batched=True, batch_size=args.per_device_train_batch_size)

    def collated_columns(self) -> Mapping[str, str]:
        return {name: name for name in (*_IDS, "KL_completion_ids", LABEL_COLUMN)}

    def _tokenized(self, dataset: Dataset) -> Dataset:
        args, columns = self.args, list(first_row(dataset))
        if {*_SIDES} <= {*columns}:
            if "prompt" not in columns:
                dataset, columns = mapped(dataset, _with_shared_prompt, args), [*columns, "prompt"]
            dataset = mapped(dataset, _unpaired, args, batched=True, remove_columns=columns)
        elif not {"prompt", "completion", LABEL_COLUMN} <= {*columns}:
            if {*_IDS, LABEL_COLUMN} <= {*columns}:
                return dataset
            raise DataError(
                f"A row needs `prompt`, `completion` and `label`, or `chosen` and `rejected`; it has {sorted(columns)}."
            )
        return mapped(dataset, partial(_with_ids, tokenizer=self.row_tokenizer), args)

    def _advise_on_weights(self, labels: Sequence[bool]) -> None:
        good, bad = sum(labels), len(labels) - sum(labels)
        if good in (0, bad, len(labels)) or not self.args.undesirable_weight:
            return
        lowest, highest = (round(each * self.args.undesirable_weight * bad / good, 2) for each in _BEST_BALANCE)
        if not lowest <= self.args.desirable_weight <= highest:
            self.say(
                f"{good} rows are desirable and {bad} are not. For that ratio, KTO's paper advises a desirable_weight "
                f"from {lowest} to {highest}, or a matching change of undesirable_weight."
            )


def _with_shared_prompt(row: Row) -> Row:
    return with_prompt(row["chosen"], row["rejected"])


def _unpaired(pairs: Mapping[str, list[object]]) -> Row:
    """All the chosen rows, and then all the rejected ones."""
    count = len(pairs["chosen"])
    sides = {"completion": pairs["chosen"] + pairs["rejected"], LABEL_COLUMN: [True] * count + [False] * count}
    # A pair's own `label` or `completion` says nothing of its sides.
    return sides | {name: 2 * pairs[name] for name in pairs if name not in (*_SIDES, *sides)}


def _with_ids(row: Row, tokenizer: RowTokenizer) -> Row:
    read_label(row)  # A bad one raises now, and not in some later batch.
    return divided_ids(row, tokenizer, ["completion"])


def _rotated(batch: Mapping[str, list[object]]) -> Row:
    return {"KL_completion_ids": batch["completion_ids"][-1:] + batch["completion_ids"][:-1]}
