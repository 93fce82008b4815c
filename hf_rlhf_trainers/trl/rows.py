"""Steps over a `datasets` table or stream."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import datasets
from transformers import TrainingArguments

from ..data.caching import code_digest
from ..data.fields import Row

logger = logging.getLogger(__name__)

Dataset: TypeAlias = datasets.Dataset | datasets.IterableDataset


def first_row(dataset: Dataset) -> Row:
    """The row from which a dataset's columns and format are told."""
    return next(iter(dataset), {})


def as_lists(dataset: Dataset) -> Dataset:
    """The columns that a dataset's format shows, as Python's own values."""
    shown = getattr(dataset, "format", {})
    is_narrowed = shown.get("columns") and not shown["output_all_columns"]
    return (dataset.select_columns(shown["columns"]) if is_narrowed else dataset).with_format(None)


def picked(rows: Sequence[Row], names: Mapping[str, str]) -> list[Row]:
    """The rows with only those columns that `names` has, under the names that it gives them."""
    return [{new: row[old] for old, new in names.items() if old in row} for row in rows]


def mapped(dataset: Dataset, function: Callable[..., Row], args: TrainingArguments, **options: object) -> Dataset:
    """`dataset.map`, in `dataset_num_proc` processes. The function is hashed and pickled, with all that it holds."""
    return dataset.map(partial(_call, function, code_digest()), **_processes(dataset, args), **options)


def kept(dataset: Dataset, is_kept: Callable[[Row], bool], args: TrainingArguments, reason: str) -> Dataset:
    """`dataset.filter`. The other rows are counted in a notice that ends with `because {reason}`."""
    rest = dataset.filter(partial(_call, is_kept, code_digest()), **_processes(dataset, args))
    if isinstance(dataset, datasets.Dataset) and len(rest) < len(dataset) and args.process_index == 0:
        logger.warning(f"{len(dataset) - len(rest)} of {len(dataset)} rows are dropped, because {reason}.")
    return rest


def _call(function: Callable[[Row], object], _code_digest: str, row: Row) -> object:
    """The digest becomes part of the cache's key, so that rows which another release made are not reused."""
    return function(row)


def _processes(dataset: Dataset, args: TrainingArguments) -> dict[str, int | None]:
    return {"num_proc": getattr(args, "dataset_num_proc", None)} if isinstance(dataset, datasets.Dataset) else {}
