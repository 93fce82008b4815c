"""A whole dataset through a `RowEncoder`, with one line on what was cut or dropped."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..dependencies import is_instance
from .encoders import Encoded, RowEncoder
from .records import DataError

logger = logging.getLogger(__name__)


@dataclass
class _Account:
    rows: int = 0
    cut_rows: int = 0
    cut_tokens: int = 0
    faults: Counter[str] = field(default_factory=Counter)

    def add(self, cut_tokens: int, fault: str) -> None:
        self.rows += 1
        self.cut_rows += cut_tokens > 0
        self.cut_tokens += cut_tokens
        if fault:
            self.faults[fault] += 1


@dataclass(frozen=True)
class Preparation:
    """Encodes one dataset.

    Attributes:
        encoder: What is done to each row.
        name: What messages call the dataset.
        keep_every_row: Keep the rows from which nothing can be learnt, so that predictions line up with inputs.
        quiet: Leave the report to another process.
    """

    encoder: RowEncoder
    name: str
    keep_every_row: bool = False
    quiet: bool = False

    def apply(self, dataset: Any, num_proc: int | None = None) -> Any:
        """Return the encoded dataset: lazily for a stream, and otherwise after checking every row."""
        if isinstance(dataset, torch.utils.data.IterableDataset):
            return (SizedEncodedStream if isinstance(dataset, Sized) else EncodedStream)(dataset, self)
        if is_instance(dataset, "datasets", "Dataset"):
            return self._map(dataset, num_proc)
        return EncodedRows(self.encode_rows(dataset[index] for index in range(len(dataset))))

    def encode_rows(self, rows: Iterable[Any], warn_early: bool = False) -> Iterator[dict[str, Any]]:
        """Yield the encoded rows and report at the end; with `warn_early`, also at the first loss."""
        account = _Account()
        for index, row in enumerate(rows):
            encoded = self._encode(row, index)
            account.add(encoded.cut_tokens, encoded.fault)
            if warn_early and (encoded.cut_tokens or encoded.fault):
                warn_early = False
                self._report(account, "so far, ")
            if self.keep_every_row or not encoded.fault:
                yield encoded.row
        self._close(account)

    def _map(self, dataset: Any, num_proc: int | None) -> Any:
        self._encode(dataset[0], 0)  # In this process, which workers and the cache would leave without a template.
        encoded = dataset.map(
            self._encode_with_account,
            with_indices=True,
            fn_kwargs={"cache_key": _source_digest()},
            remove_columns=dataset.column_names,
            num_proc=num_proc,
            desc=f"Tokenising {self.name}",
        ).with_format(None)
        account, notes = _Account(), encoded.select_columns(["_cut_tokens", "_fault"]).to_dict()
        for cut_tokens, fault in zip(notes["_cut_tokens"], notes["_fault"], strict=True):
            account.add(cut_tokens, fault)
        self._close(account)
        if account.faults and not self.keep_every_row:
            encoded = encoded.select([index for index, fault in enumerate(notes["_fault"]) if not fault])
        return encoded.remove_columns(list(notes))

    def _encode_with_account(self, row: Any, index: int, cache_key: str) -> dict[str, Any]:
        encoded = self._encode(row, index)
        return {**encoded.row, "_cut_tokens": encoded.cut_tokens, "_fault": encoded.fault}

    def _encode(self, row: Any, index: int) -> Encoded:
        try:
            return self.encoder(row)
        except DataError as error:
            raise DataError(f"{self.name}, row {index}: {error}.") from error.__cause__

    def _close(self, account: _Account) -> None:
        if account.rows and account.faults.total() == account.rows and not self.keep_every_row:
            raise DataError(f"No row of {self.name} is left: {self._summary(account)}.")
        self._report(account)

    def _report(self, account: _Account, opening: str = "") -> None:
        if (account.cut_rows or account.faults) and not self.quiet:
            logger.warning(f"{self.name}: {opening}{self._summary(account)}.")

    def _summary(self, account: _Account) -> str:
        limit, verb = self.encoder.limits.max_length, "kept although" if self.keep_every_row else "dropped because"
        parts = [f"{count} of {account.rows} rows {verb} {fault}" for fault, count in account.faults.items()]
        if account.cut_rows:
            cut = f"{account.cut_rows} of {account.rows} rows cut to max_length={limit}, by {account.cut_tokens} tokens"
            parts.insert(0, cut)
        return "; ".join(parts)


class EncodedRows(list[dict[str, Any]]):
    """Encoded rows in memory. Unlike a plain list, it can be referred to weakly."""


class EncodedStream(torch.utils.data.IterableDataset):
    """A stream whose rows are encoded as they pass."""

    def __init__(self, source: Any, preparation: Preparation) -> None:
        self.source, self.preparation = source, preparation

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self.preparation.encode_rows(self.source, warn_early=True)

    def set_epoch(self, epoch: int) -> None:
        """Let a shuffled source reshuffle."""
        if hasattr(self.source, "set_epoch"):
            self.source.set_epoch(epoch)


class SizedEncodedStream(EncodedStream):
    """A stream that knows its length, which lets a `Trainer` count epochs."""

    def __len__(self) -> int:
        return len(self.source)


def _source_digest() -> str:
    """`datasets` keys its cache on a function's name, so a release that tokenises differently must change the key."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
