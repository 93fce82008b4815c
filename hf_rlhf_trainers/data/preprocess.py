"""A whole dataset through a `RowProcessor`, with one line on what was cut, dropped or skipped."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice, pairwise
from typing import TypeAlias

import datasets
import numpy as np
import torch

from .caching import cache_folder, fingerprint
from .chat.rendering import ensure_template
from .errors import DataError, printable
from .fields import Row, by_row, is_blank, read_fp32
from .groups import GROUP_COLUMN, group_of
from .io.reading import FileData, FileRows
from .options import DataOptions
from .processors.base import Encoded, RowProcessor, joined_warnings
from .rows import RowSource, without_filler
from .stats import PreprocessStats
from .tokenizing import Draft

logger = logging.getLogger(__name__)

_Prepared: TypeAlias = "EncodedRows | EncodedStream | datasets.Dataset"
_STATS_COLUMNS = dict.fromkeys(("_cut_tokens", "_branch_tokens", "_turn_tokens"), datasets.Value("int64"))
_STATS_COLUMNS |= {"_is_chat": datasets.Value("bool")}
_STATS_COLUMNS |= dict.fromkeys(("_drop_reason", "_warning", "_error"), datasets.Value("string"))
_ROWS_AT_A_TIME = 1000
_ROWS_IN_A_CHUNK = 64
_CHARACTERS_IN_A_CHUNK = 1 << 19  # The tokenizer's results take about a hundred bytes for each token.


class _BadRowError(Exception):
    """Carries a row's index and its error out of a worker, which does not know where the row came from."""


@dataclass(frozen=True)
class Preprocessor:
    """Encodes datasets.

    Attributes:
        processor: What is done to each row.
        options: How columns are named, and what happens to bad and to over-long rows.
        keep_every_row: Neither drop nor skip a row, so that predictions line up with inputs.
        quiet: Leave the report to another process.
        number_columns: Columns that the loss reads, kept as numbers unless the processor makes one of that name.
        group_by: A column whose value is kept as the name of the row's group.
    """

    processor: RowProcessor
    options: DataOptions = field(default_factory=DataOptions)
    keep_every_row: bool = False
    quiet: bool = False
    number_columns: tuple[str, ...] = ()
    group_by: str | None = None

    def apply(self, source: RowSource, num_proc: int | None = None, shared: bool = False) -> _Prepared:
        """Return the encoded dataset: lazily for a stream, and otherwise after checking every row.

        Args:
            source: The rows, which are no mix.
            num_proc: The number of processes that tokenise.
            shared: Other processes will ask for the same, so the result goes into the cache, whatever the source.
        """
        if source.columns not in (None, self.options.columns):
            return self.for_source(source).apply(source, num_proc, shared)
        if source.is_stream:
            return (SizedEncodedStream if isinstance(source.rows, Sized) else EncodedStream)(source, self)
        self.options.columns.check(source, source.name)
        in_arrow = isinstance(source.rows, FileRows | datasets.Dataset)
        if in_arrow or ((shared or num_proc) and not self.processor.is_tokenized(source.first_row)):
            return self._map(source, num_proc, shared)
        return EncodedRows(self.encode_rows(source))

    def encode_rows(self, source: RowSource, warn_early: bool = False) -> Iterator[Row]:
        """Yield the encoded rows and report at the end; with `warn_early`, also at the first finding."""
        stats = PreprocessStats()
        for index, (_, encoded) in enumerate(self.outcomes(source)):
            with _naming_rows(source):
                self._accepted(encoded, index)
            stats.add(encoded)
            if warn_early and (encoded.cut_tokens or encoded.drop_reason or encoded.warning or encoded.error):
                warn_early = False
                self._report(stats, source, is_complete=False)
            if self._keeps(encoded):
                yield encoded.row
        self._report(stats, source)

    def for_source(self, source: RowSource) -> "Preprocessor":
        """This one, with the source's own names for columns if it has any."""
        return self if source.columns is None else replace(self, options=replace(self.options, columns=source.columns))

    def outcomes(self, source: RowSource) -> Iterator[tuple[Row, Encoded]]:
        """Each row under the formats' names, and what becomes of it. A bad row gives an `error`, not an exception."""
        for part in source.members:
            preprocessor = self.for_source(part)
            for rows in ([row] for row in part) if part.is_stream else [part]:  # A stream is not read ahead.
                yield from preprocessor._encode_many(rows)

    def _encode_many(self, rows: Iterable[object]) -> Iterator[tuple[Row, Encoded]]:
        """The tokenizer releases the GIL, so it works on one chunk of rows while the next is drafted."""
        remaining = iter(rows)
        with ThreadPoolExecutor(1) as pool:
            chunks = iter(lambda: self._draft_some(islice(remaining, _ROWS_IN_A_CHUNK)), [])
            drafts = ((chunk, [draft for _, _, draft in chunk if isinstance(draft, Draft)]) for chunk in chunks)
            started = ((chunk, pool.submit(self.processor.prefetch, each)) for chunk, each in drafts)
            for (chunk, tokenizing), _ in pairwise(chain(started, [([], Future())])):
                tokenizing.result()
                for row, renamed, draft in chunk:
                    yield renamed, self._encode(row, renamed, draft)

    def _draft_some(self, rows: Iterable[object]) -> list[tuple[object, Row, Draft | DataError | None]]:
        drafted: list[tuple[object, Row, Draft | DataError | None]] = []
        size = 0
        for row in rows:
            try:
                if isinstance(row, DataError):
                    raise row
                drafted.append((row, renamed := self.options.columns(row), draft := self.processor.draft(renamed)))
                size += sum(len(passage.text) for text in draft.texts for passage in text.passages) if draft else 0
            except DataError as error:
                drafted.append((row, {}, error))
            if size > _CHARACTERS_IN_A_CHUNK:
                break
        return drafted

    def _encode(self, row: object, renamed: Row, draft: Draft | DataError | None) -> Encoded:
        if isinstance(draft, DataError):
            return Encoded({}, error=str(draft))
        try:
            encoded = self._processed(renamed, draft)
        except DataError as error:
            return Encoded({}, error=str(error))
        if self.group_by is not None and isinstance(row, Mapping):
            encoded = encoded._replace(row={**encoded.row, GROUP_COLUMN: group_of(row, self.group_by)})
        if absent := self.options.columns.absent(row):
            lacking = f"have no column {absent!r}, which `columns` names"
            encoded = encoded._replace(warning=joined_warnings([encoded.warning, lacking]))
        strategy, limit = self.options.max_length_strategy, self.processor.limits.max_length
        if encoded.cut_tokens and strategy == "raise":
            too_long = f"it has {max(encoded.lengths)} tokens; expected at most max_length={limit}"
            reason = f"{too_long}, since max_length_strategy is 'raise'"
            return Encoded({}, encoded.lengths, error=reason, is_final=True)
        if encoded.cut_tokens and strategy == "drop" and not self.keep_every_row:
            return encoded._replace(cut_tokens=0, drop_reason=f"it is longer than max_length={limit}")
        return encoded

    def _processed(self, row: Row, draft: Draft | None) -> Encoded:
        encoded, numbers = self.processor.encode(row, draft), {}
        for name in self.number_columns:
            # A tokenised row's other columns may pass through the processor unread.
            if encoded.row.get(name, value := row.get(name)) is value:
                if is_blank(value) and not self.keep_every_row:
                    raise DataError(f"it has no `{name}`, which the loss reads")
                numbers[name] = np.nan if is_blank(value) else read_fp32(value, name)
        return encoded._replace(row={**encoded.row, **numbers}) if numbers else encoded

    def _accepted(self, encoded: Encoded, index: int) -> Encoded:
        if encoded.error and (not self.options.skip_bad_rows or encoded.is_final):
            raise _BadRowError(index, encoded.error)
        if encoded.error and self.keep_every_row:
            raise _BadRowError(
                index, f"{encoded.error}. skip_bad_rows does not apply to prediction, since every row must get a result"
            )
        return encoded

    def _keeps(self, encoded: Encoded) -> bool:
        return self.keep_every_row or not (encoded.drop_reason or encoded.error)

    def _map(self, source: RowSource, num_proc: int | None, shared: bool) -> datasets.Dataset:
        table, restore = _as_table(source.rows)

        # Declared, because the first rows need not show every column, and a skipped row shows none.
        passed_through = table.features if "input_ids" in table.column_names else {}
        numbers = dict.fromkeys(self.number_columns, datasets.Value("float64"))
        features = {**passed_through, **numbers, **self.processor.features()}
        features |= {} if self.group_by is None else {GROUP_COLUMN: datasets.Value("string")}
        arguments = {"restore": restore, "columns": list(features)}
        features |= _STATS_COLUMNS
        settings = vars(self.processor) | {"tokenizer": None, "records": None, "class": type(self.processor)}
        options = (replace(self.options, seed=0), self.keep_every_row, self.number_columns, self.group_by)
        key = fingerprint(self.processor.tokenizer, table._fingerprint, arguments, settings, options)
        is_in_memory = shared and key is not None and not table.cache_files
        with _naming_rows(source):
            encoded = table.map(
                self._encode_stored,
                with_indices=True,
                batched=True,
                batch_size=_ROWS_AT_A_TIME,
                fn_kwargs=arguments,
                remove_columns=table.column_names,
                features=datasets.Features(features),
                cache_file_name=str(cache_folder() / f"{key}.arrow") if is_in_memory else None,
                new_fingerprint=key,
                num_proc=num_proc,
                desc=printable(f"Tokenising {source.name}"),
            ).with_format(None)

        stats, kept, has_chat = PreprocessStats(), np.empty(len(encoded), dtype=bool), False
        batches = encoded.select_columns(list(_STATS_COLUMNS)).iter(_ROWS_AT_A_TIME)
        for index, stored in enumerate(row for batch in batches for row in by_row(batch)):
            outcome = Encoded({}, **{column[1:]: value for column, value in stored.items()})
            stats.add(outcome)
            kept[index], has_chat = self._keeps(outcome), has_chat or outcome.is_chat
        # Workers and the cache leave this process's tokenizer without the template that it is to save.
        if has_chat and self.processor.tokenizer is not None:
            ensure_template(self.processor.tokenizer)
        self._report(stats, source)
        if not self.processor.fits_table:
            indices = datasets.Dataset.from_dict({"input_ids": kept.nonzero()[0]})  # Until the transform reads them.
            return indices.with_transform(partial(self._encode_again, source, table, restore))
        unused = [column for column in features if encoded.data.column(column).null_count == len(encoded)]
        encoded = encoded.remove_columns([*_STATS_COLUMNS, *unused])
        return encoded if kept.all() else encoded.select(kept.nonzero()[0], keep_in_memory=True)

    def _encode_stored(
        self,
        stored: dict[str, list[object]],
        indices: list[int],
        restore: Callable[[Row], object],
        columns: list[str],
    ) -> dict[str, list[object]]:
        outcomes = zip(self._encode_many(map(restore, by_row(stored))), indices, strict=True)
        rows = [self._accepted(encoded, index) for (_, encoded), index in outcomes]
        stats = {column: [getattr(encoded, column[1:]) for encoded in rows] for column in _STATS_COLUMNS}
        return {column: [encoded.row.get(column) for encoded in rows] for column in columns} | stats

    def _encode_again(
        self, source: RowSource, table: datasets.Dataset, restore: Callable[[Row], object], batch: dict[str, list[int]]
    ) -> dict[str, list[object]]:
        """The encoded rows at the indices in `batch`, by column."""
        with _naming_rows(source):
            outcomes = self._encode_many(restore(table[index]) for index in batch["input_ids"])
            rows = [
                self._accepted(each, index).row for (_, each), index in zip(outcomes, batch["input_ids"], strict=True)
            ]
        return {column: [row.get(column) for row in rows] for row in rows[:1] for column in row}

    def _report(self, stats: PreprocessStats, source: RowSource, is_complete: bool = True) -> None:
        """Log what became of the rows. Raises if all have been read and none is left."""
        parts = stats.findings(self.processor.limits.max_length, self.keep_every_row)
        for index, error in list(stats.errors.items())[:1]:
            parts.append(f"{stats.bad_rows} of {stats.rows} rows skipped as bad, first {source.place(index)}: {error}")
        summary = "; ".join(parts)
        if is_complete and stats.rows and not stats.usable_rows and not self.keep_every_row:
            raise DataError(f"No row of {source.name} is left: {summary}.")
        if summary and not self.quiet:
            logger.warning(printable(f"{source.name}: {'' if is_complete else 'so far, '}{summary}."))


class EncodedRows(list[Row]):
    """Encoded rows in memory. Unlike a plain list, it can be referred to weakly."""


class EncodedStream(torch.utils.data.IterableDataset[Row]):
    """A stream whose rows are encoded as they pass."""

    def __init__(self, source: RowSource, preprocessor: Preprocessor) -> None:
        self.source, self.preprocessor = source, preprocessor
        self._has_template = torch.zeros((), dtype=torch.bool).share_memory_()  # Written by the loader's workers.

    def __iter__(self) -> Iterator[Row]:
        for row in self.preprocessor.encode_rows(self.source, warn_early=True):
            if getattr(self.preprocessor.processor.tokenizer, "chat_template", None) is not None:
                self._has_template.fill_(True)
            yield row

    def take_workers_template(self) -> None:
        """If a worker's copy of the tokenizer was given the plain template, give it to this process's too."""
        if self._has_template and (tokenizer := self.preprocessor.processor.tokenizer) is not None:
            ensure_template(tokenizer)

    def set_epoch(self, epoch: int) -> None:
        """Let a shuffled source reshuffle."""
        if hasattr(self.source.rows, "set_epoch"):
            self.source.rows.set_epoch(epoch)


class SizedEncodedStream(EncodedStream):
    """A stream that knows its length, which lets a `Trainer` count epochs."""

    def __len__(self) -> int:
        return len(self.source.rows)


@contextmanager
def _naming_rows(source: RowSource) -> Iterator[None]:
    try:
        yield
    except _BadRowError as error:
        index, reason = error.args
        raise DataError(f"{source.place(index)}: {reason}.") from None


def _as_table(rows: FileData | Sequence[object]) -> tuple[datasets.Dataset, Callable[[Row], object]]:
    """A `datasets.Dataset` to map over, and the function that gives the source's row for each of its rows."""
    if isinstance(rows, FileRows):
        return rows.table, FileRows.restore
    if isinstance(rows, datasets.Dataset):
        return rows, partial(without_filler, features=rows.features)
    return datasets.Dataset.from_dict({"index": np.arange(len(rows))}), partial(_row_at, rows=rows)


def _row_at(stored: Row, rows: Sequence[object]) -> object:
    return rows[stored["index"]]
