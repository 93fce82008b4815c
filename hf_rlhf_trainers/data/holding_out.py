"""Setting part of the training rows aside for evaluation."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ..kernels.cross_entropy import IGNORE_INDEX
from .columns import ColumnMapping
from .errors import DataError
from .fields import Row, read_token_ids
from .formats import read_record
from .options import DataOptions
from .ranking import Ranking, common_start, is_tokenized, prompt_ids
from .rows import RowSource, mix_of


def hold_out(source: RowSource, size: float, options: DataOptions) -> tuple[RowSource, RowSource]:
    """The rows to train on, and a share or a count of `size` to evaluate. Rows with one prompt stay together.

    The choice depends on the seed and on the prompts, and not on their order.
    """
    if not (0 < size < 1 or (size >= 1 and size % 1 == 0)):
        raise ValueError(f"eval_split must be a fraction between 0 and 1, or a whole number of rows; got {size}.")
    if source.is_stream:
        raise ValueError(
            f"eval_split does not work with a streaming dataset. Pass {source.name}.take(n) as eval_dataset, and "
            f"train on {source.name}.skip(n)."
        )
    parts, rows = source.members, len(source.rows)
    if (wanted := max(round(size * rows), 1) if size < 1 else int(size)) >= rows:
        raise ValueError(f"eval_split={size:g} leaves none of the {rows} rows of {source.name} to train on.")
    for questions in (1, None):  # If all conversations open alike, their later questions tell them apart.
        prompts = (_prompt(row, part.columns or options.columns)[:questions] for part in parts for row in part)
        keys = np.fromiter((_key(options.seed, each or index) for index, each in enumerate(prompts)), np.uint64, rows)
        _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        if len(sizes) > 1:
            break
    else:
        raise ValueError(
            f"eval_split cannot divide {source.name}, because all its rows have the same prompt, and such rows are "
            "kept together. Pass an eval_dataset instead."
        )

    is_held = np.zeros(len(sizes), dtype=bool)
    for group, count in enumerate(sizes.tolist()):
        if count <= wanted:
            is_held[group], wanted = True, wanted - count
    if not is_held.any():
        is_held[sizes.argmin()] = True
    masks = np.split(is_held[groups], np.cumsum([len(part.rows) for part in parts])[:-1])
    by_part = list(zip(parts, masks, strict=True))
    kept = [part.select(np.flatnonzero(~mask)) for part, mask in by_part if not mask.all()]
    held = [part.select(np.flatnonzero(mask)) for part, mask in by_part if mask.any()]
    held = [replace(part, name=f"{part.name} (held out)", weight=1) for part in held]
    return mix_of(source.name, kept), mix_of(f"{source.name} (held out)", held)


def _key(seed: int, prompt: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii((seed, prompt)).encode(), digest_size=8).digest())


def _prompt(row: object, columns: ColumnMapping) -> list[object]:
    """A row's questions, alike in every layout. It has none if it cannot be read."""
    with suppress(DataError):
        if not isinstance(renamed := columns(row), Mapping):
            return []
        if is_tokenized(renamed) or renamed.get("completion_ids") is not None:
            return [prompt_ids(renamed) or _tokenized_prompt(renamed)]
        has_prompt = renamed.get("prompt") is not None  # Beside one, `text` may be meant for a reward function.
        record = read_record({name: value for name, value in renamed.items() if name != "text" or not has_prompt})
        prompt, _ = record.split()
        if record.is_conversation:
            return [entry["content"].strip() for entry in prompt or record.wholes()[0] if entry["role"] == "user"]
        shared_words = record.wholes()[0][: common_start(*record.wholes())].rpartition(" ")[0]
        return [(prompt or (shared_words if len(record.responses) > 1 else "") or record.wholes()[0]).strip()]
    return []


def _tokenized_prompt(row: Row) -> list[int]:
    first, *others = Ranking.from_row(row).sequences
    if others:
        return first[: common_start(first, *others)]
    for column, ignored in (("labels", IGNORE_INDEX), ("completion_mask", 0), ("assistant_masks", 0)):
        if row.get(column) is not None:
            marks, ids = read_token_ids(row[column], column), read_token_ids(row["input_ids"], "input_ids")
            return ids[: common_start(marks, [ignored] * len(marks))] or first
    return first
