"""What `SFTConfig` does to tokenised rows: cutting, packing and shuffling."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator, Sized
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, cast

import datasets
import numpy as np
from torch.utils.data import Subset

from ..data.branches import BRANCH_LENGTHS, cut
from ..data.fields import Row, by_row
from ..data.options import check_choice
from ..data.rows import Rows, RowSource
from ..kernels.cross_entropy import IGNORE_INDEX
from .configs import trl_settings
from .rows import Dataset, first_row, kept, mapped

if TYPE_CHECKING:
    from trl import SFTConfig

SEQUENCE_LENGTHS = "seq_lengths"
"""The column of a packed row: how long each of its sequences is. None of them attends to another."""

_COLUMNS = ("input_ids", "labels")
_Sequence = tuple[list[int], list[int]]


def check_arrangement(args: SFTConfig) -> None:
    """Raise unless `arranged` can do what the config asks."""
    check_choice("truncation_mode", args.truncation_mode, ("keep_start", "keep_end"))
    check_choice("packing_strategy", args.packing_strategy, ("bfd", "bfd_split", "wrapped"))
    if (args.packing or args.eval_packing) and args.max_length is None:
        raise ValueError("packing fills rows of max_length tokens, so max_length cannot be None.")


def arranged(dataset: Dataset, args: SFTConfig, split: str) -> Dataset:
    """Rows of `input_ids` and `labels`, packed or else cut to `max_length`. A `test` set keeps its rows in order."""
    packs = args.packing if split == "train" or args.eval_packing is None else args.eval_packing
    shuffled = (lambda rows: rows.shuffle(seed=args.seed)) if args.shuffle_dataset and split != "test" else None
    if packs and split != "test":
        pack = partial(_pack, size=args.max_length, strategy=args.packing_strategy)
        columns = list(first_row(dataset))
        dataset = mapped(shuffled(dataset) if shuffled else dataset, pack, args, batched=True, remove_columns=columns)
    elif args.max_length is not None:
        part = slice(-args.max_length, None) if args.truncation_mode == "keep_end" else slice(args.max_length)
        dataset = mapped(dataset, partial(_cut, part=part), args)
        if split != "test":
            dataset = kept(dataset, _has_label, args, f"they have no label within max_length={args.max_length}")
    return shuffled(dataset) if shuffled else dataset


def cuts_rows(args: object) -> bool:
    """Whether a config asks a top-level trainer for TRL's way of fitting rows to `max_length`."""
    return any(trl_settings(args).get(name) for name in ("packing", "eval_packing", "truncation_mode"))


def arranges_rows(args: object) -> bool:
    """Whether it asks for that, or for shuffling."""
    return cuts_rows(args) or "shuffle_dataset" in trl_settings(args)


def arranged_branches(rows: Rows, args: SFTConfig, split: str) -> Rows:
    """`arranged` for the rows of a top-level trainer, in which a sequence is a branch."""
    check_arrangement(args)
    if not cuts_rows(args) and isinstance(rows, Sized):  # It only shuffles, so the rows stay as they are.
        order = np.random.default_rng(args.seed).permutation(len(rows)).tolist()
        shuffled = rows.select(order) if isinstance(rows, datasets.Dataset) else Subset(cast(Any, rows), order)
        return rows if split == "test" else shuffled
    kind = datasets.Dataset if isinstance(rows, Sized) else datasets.IterableDataset
    dataset = arranged(kind.from_generator(partial(_with_lengths, rows)), args, split)
    return (
        dataset.rename_column(SEQUENCE_LENGTHS, BRANCH_LENGTHS) if SEQUENCE_LENGTHS in first_row(dataset) else dataset
    )


def _with_lengths(rows: Rows) -> Iterator[Row]:
    for row in RowSource("rows", rows):
        numbers = {name: value for name, value in row.items() if isinstance(value, int | float)}  # For `loss_columns`.
        lengths = row.get(BRANCH_LENGTHS) or [len(row["input_ids"])]
        yield {**numbers, **{name: row[name] for name in _COLUMNS}, SEQUENCE_LENGTHS: lengths}


def _sequences(row: Row) -> Iterator[_Sequence]:
    return zip(*(cut(row[name], row.get(SEQUENCE_LENGTHS)) for name in _COLUMNS), strict=True)


def _joined(sequences: list[_Sequence]) -> dict[str, list[int]]:
    ids, labels = (list(chain.from_iterable(each[side] for each in sequences)) for side in (0, 1))
    return {"input_ids": ids, "labels": labels, SEQUENCE_LENGTHS: [len(ids) for ids, _ in sequences]}


def _cut(row: Row, part: slice) -> Row:
    short = _joined([(ids[part], labels[part]) for ids, labels in _sequences(row)])
    return {name: values for name, values in short.items() if name in row}


def _has_label(row: Row) -> bool:
    return any(label != IGNORE_INDEX for label in row["labels"])


def _pack(table: dict[str, list[list[int]]], size: int, strategy: str) -> dict[str, list[list[int]]]:
    sequences = [each for row in by_row(table) for each in _sequences(row) if each[0]]
    if strategy == "wrapped":
        whole = _joined(sequences)
        return {name: _pieces(whole[name], size) for name in _COLUMNS}
    parts = (list(zip(_pieces(ids, size), _pieces(labels, size), strict=True)) for ids, labels in sequences)
    bins = _best_fit([piece for each in parts for piece in (each if strategy == "bfd_split" else each[:1])], size)
    packed = list(map(_joined, bins))
    return {name: [row[name] for row in packed] for name in (*_COLUMNS, SEQUENCE_LENGTHS)}


def _pieces(values: list[int], size: int) -> list[list[int]]:
    return [values[start : start + size] for start in range(0, len(values), size)]


def _best_fit(sequences: list[_Sequence], size: int) -> list[list[_Sequence]]:
    """Longest first, each into the fullest bin that has room; among equals, the one that has waited longest."""
    bins: list[list[_Sequence]] = []
    rooms: list[tuple[int, int, int]] = []  # Sorted: a bin's free tokens, when it was last filled, and its number.
    for turn, sequence in enumerate(sorted(sequences, key=lambda each: -len(each[0]))):
        if (place := bisect_left(rooms, (len(sequence[0]),))) < len(rooms):
            room, _, number = rooms.pop(place)
        else:
            room, number = size, len(bins)
            bins.append([])
        bins[number].append(sequence)
        insort(rooms, (room - len(sequence[0]), turn, number))
    return bins
