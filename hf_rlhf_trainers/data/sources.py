"""Whatever was given as a dataset, opened: files, folders, patterns, Hub names, datasets, and lists of those."""

import glob
import logging
import os
import re
from collections.abc import Callable, Collection, Mapping, Sized
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard

import datasets
import numpy as np
import torch

from .columns import KNOWN_COLUMNS, ColumnMapping
from .errors import DataError, naming, printable, short
from .fields import check_width
from .formats import is_raw
from .io.folders import data_files, split_files
from .io.reading import is_data_name, read_file
from .io.unpacking import unpacked
from .layouts import LAYOUT_COLUMNS
from .options import DataOptions
from .ranking import is_tokenized
from .rows import RowSource, mix_of, sample_rows

logger = logging.getLogger(__name__)

MAX_WEIGHT = 1_000

_ENTRY_KEYS = ("path", "weight", "max_rows", "columns")
_NAME_AND_SPLIT = re.compile(r"(?P<name>([A-Za-z]:[\\/])?[^:]+)((:(?P<config>[\w.-]+))?:(?P<split>\w[\w.+%:\[\]-]*))?")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_DATASETS = datasets.Dataset | datasets.IterableDataset | torch.utils.data.Dataset


def open_source(
    dataset: object, name: str, options: DataOptions, quiet: bool = False, any_rows: bool = False
) -> RowSource:
    """Open one source, or a list of them as a mix. A dataset is taken as it is.

    Args:
        dataset: A source, a dict of its `path`, `weight`, `max_rows` and `columns`, or a list of either.
        name: What messages call it, unless it has a name.
        options: Its encoding, its columns and the seed.
        quiet: Leave it to another process to say what was assumed.
        any_rows: Whether a row may be anything, so that a list of texts is taken for sources only if it names files.
    """
    if not is_mix(dataset, any_rows):
        parts = _Opener(options, quiet).open(dataset, name)
    else:
        entries = enumerate(dataset) if isinstance(dataset, list | tuple) else [(0, dataset)]
        parts = [part for at, entry in entries for part in _open_entry(entry, f"{name}[{at}]", options, quiet)]
    if len(parts) > 1 and options.columns.pairs:
        parts = _with_columns_where_they_apply(parts, options.columns)
    return mix_of(os.fspath(dataset) if isinstance(dataset, str | os.PathLike) else name, parts)


def is_mix(dataset: object, any_rows: bool = False) -> bool:
    """Whether `dataset` lists sources, or gives one with its options."""
    entries = dataset[:100] if isinstance(dataset, list | tuple) else [dataset] if type(dataset) is dict else []
    if not entries or any(map(_is_row, entries)):  # Beside a row, anything else is a bad row.
        return False
    is_entry = type(entries[0]) is dict and entries[0].keys() <= {*_ENTRY_KEYS}
    first = entries[0].get("path") if is_entry else entries[0]
    if isinstance(first, str | os.PathLike):
        return not any_rows or (is_data_name(name := os.fspath(first)) and not name.endswith(".txt"))
    return isinstance(first, _DATASETS) or (isinstance(first, list) and not any_rows and any(map(_is_row, first[:1])))


def is_named_sets(dataset: object) -> TypeGuard[dict[str, object]]:
    """Whether an evaluation dataset is a dict of sets, and not one source with its options."""
    is_entry = isinstance(dataset, dict) and "path" in dataset and {"path"} < dataset.keys() <= {*_ENTRY_KEYS}
    return isinstance(dataset, dict) and not is_entry


def check_source_names(dataset: object) -> None:
    """Raise if a source is neither a path that exists nor in the form of a Hub dataset's name."""
    if isinstance(dataset, str):
        if not matching_paths(dataset):
            _name_and_split(dataset)
    elif isinstance(dataset, list | dict):
        for each in (
            dataset if isinstance(dataset, list) else [dataset["path"]] if "path" in dataset else dataset.values()
        ):
            check_source_names(each)


def _is_row(value: object) -> bool:
    return is_raw(value) or is_tokenized(value)


def _open_entry(entry: Any, name: str, options: DataOptions, quiet: bool) -> list[RowSource]:
    entry = entry if type(entry) is dict else {"path": entry}
    if "path" not in entry or not entry.keys() <= {*_ENTRY_KEYS}:
        raise DataError(f"{name} has the keys {short(list(entry))}; a source may have only {', '.join(_ENTRY_KEYS)}.")
    weight, max_rows = entry.get("weight", 1), entry.get("max_rows")
    if not isinstance(weight, int | float) or not 0 < weight <= MAX_WEIGHT:
        raise DataError(f"{name} has the weight {short(weight)}; expected a number above 0 and at most {MAX_WEIGHT:,}.")
    if max_rows is not None and not (isinstance(max_rows, int | float) and max_rows >= 1 and max_rows % 1 == 0):
        raise DataError(f"{name} has max_rows {short(max_rows)}; expected a whole number of 1 or more.")
    columns = ColumnMapping.parse(entry["columns"], options.columns.loss_columns) if "columns" in entry else None
    parts = _Opener(replace(options, columns=columns or options.columns), quiet).open(entry["path"], name)
    if any(part.is_stream for part in parts):
        raise DataError(
            f"{name} is a streaming dataset, which cannot be mixed by counting rows; combine streams with "
            "datasets.interleave_datasets."
        )
    if max_rows and (rows := sum(len(part.rows) for part in parts)) > max_rows:
        parts = _selected(parts, sample_rows(rows, int(max_rows), options.seed))
    return [replace(part, weight=weight, columns=columns) for part in parts]


def _with_columns_where_they_apply(parts: list[RowSource], columns: ColumnMapping) -> list[RowSource]:
    """Of several sources, one that is in a format already, and has none of the mapped columns, is read as it is."""
    if not any(part.columns is None and columns.applies_to(part.first_row) for part in parts):
        return parts
    spared = (
        part.columns is None and not columns.applies_to(part.first_row) and is_raw(part.first_row) for part in parts
    )
    return [replace(part, columns=ColumnMapping()) if each else part for part, each in zip(parts, spared, strict=True)]


def _selected(parts: list[RowSource], indices: np.ndarray) -> list[RowSource]:
    """The rows at `indices`, counted through all `parts`."""
    ends = np.cumsum([len(part.rows) for part in parts])
    groups = zip(parts, np.split(indices, np.searchsorted(indices, ends[:-1])), ends, strict=True)
    return [part.select(own - end + len(part.rows)) for part, own, end in groups if len(own)]


@dataclass(frozen=True)
class _Opener:
    """Finds the files or the dataset that one source stands for."""

    options: DataOptions
    quiet: bool

    def open(self, dataset: object, name: str) -> list[RowSource]:
        if isinstance(dataset, str | os.PathLike):
            name = os.fspath(dataset)
            if paths := matching_paths(name):
                return [part for each in paths for part in self._path(Path(each).expanduser(), each)]
            place, config, split = _name_and_split(name)
            if (path := Path(place).expanduser()).exists():
                return self._path(path, place, config, split)
            dataset = _load(name, place, config, split)
        if isinstance(dataset, Mapping) and not isinstance(dataset, torch.utils.data.Dataset):
            raise DataError(f"{name} has the splits {short(list(dataset))}; pass one of them.")
        if hasattr(dataset, "iterrows"):
            raise DataError(f"{name} is a DataFrame; pass its to_dict('records').")
        source = RowSource(name, dataset)
        if not source.is_stream and not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
            raise DataError(f"{name} is a {type(dataset).__name__}; expected a dataset, a list of dicts or a path.")
        with naming(name):
            check_width(dataset.num_columns if isinstance(dataset, datasets.Dataset) else 0)
        return [source]

    def _path(self, path: Path, name: str, config: str | None = None, split: str | None = None) -> list[RowSource]:
        if not (path.is_file() or path.is_dir()):
            raise DataError(
                f"{name} is a pipe or a device, which cannot be read more than once; save the data to a file."
            )
        wanted = KNOWN_COLUMNS | LAYOUT_COLUMNS | self.options.columns.sources
        with naming(name):
            path = unpacked(path, wanted) if path.is_file() else path
            if path.is_file() and split is not None:
                raise DataError(f"it is one file, and has no split {split!r}")
            if path.is_file():
                rows = read_file(path, self.options.data_encoding, wanted, partial(self._say, name))
                return [RowSource(name, rows, is_file=True)]
        if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            saved = datasets.load_from_disk(str(path))
            splits = saved if isinstance(saved, Mapping) else {"train": saved}
            return self._split(
                name, split, splits, lambda key: self.open(splits[key], f"{name}:{key}" if saved is splits else name)
            )
        files, others = data_files(path)
        if split is not None and all(file.stem == "metadata" for file in files):  # Arrow files, or pictures.
            return self.open(_load(name, str(path), config, split), name)
        if not files:
            raise DataError(
                f"{name} holds no file or sheet that can be read as data; it has {short([*map(str, others)])}."
            )
        if others:
            self._say(name, f"{short([str(file) for file in others])} are not data files, and are left out")
        with naming(name):
            by_split = split_files(path, files, config)

        def read(key: str) -> list[RowSource]:
            return [part for file in by_split[key] for part in self._path(path / file, str(Path(name, file)))]

        if loose := sorted(map(str, {*files}.difference(*by_split.values()))):
            self._say(name, f"{short(loose)} belong to none of its splits, and are left out")
        return self._split(name, split, by_split, read)

    def _split(
        self, name: str, split: str | None, splits: Collection[str], read: Callable[[str], list[RowSource]]
    ) -> list[RowSource]:
        """The rows that a `split` such as `train+test[:10%]` names, given how to `read` each of the `splits`."""
        if split is None and len(splits) > 1 and "train" in splits:
            self._say(
                name,
                f"it has the splits {short(list(splits))}, and `train` is read; to choose another, write name:split",
            )
        parts = []
        for piece in (split or (next(iter(splits)) if len(splits) == 1 else "train")).split("+"):
            if (key := piece.partition("[")[0]) not in splits:
                raise DataError(f"{name}: Unknown split {key!r}; it has {short(list(splits))}.")
            whole = read(key)
            rows = sum(len(part.rows) for part in whole)
            try:
                (span,) = datasets.ReadInstruction.from_spec(piece).to_absolute({key: rows})
            except ValueError as error:
                raise DataError(f"{name}:{piece} cannot be read: {error}") from None
            parts += _selected(whole, np.arange(rows)[span.from_ : span.to])
        if not parts:
            raise DataError(f"{name} has no rows.")
        return parts

    def _say(self, name: str, notice: str) -> None:
        if not self.quiet:
            logger.warning(printable(f"{name}: {notice}."))


def matching_paths(name: str) -> list[str]:
    """The path `name` if it exists, or else those that it matches as a pattern."""
    if Path(name).expanduser().exists():
        return [name]
    found = sorted(glob.glob(os.path.expanduser(name), recursive=True))  # noqa: PTH111, PTH207
    return [each for each in found if Path(each).is_file() or "**" not in name]  # Or a file would be read twice.


def _name_and_split(name: str) -> tuple[str, str | None, str | None]:
    parts = _NAME_AND_SPLIT.fullmatch(name)
    is_on_hub = parts and _HUB_NAME.fullmatch(parts["name"]) and (parts["split"] or not is_data_name(name))
    if parts is None or not (is_on_hub or Path(parts["name"]).expanduser().exists()):
        raise DataError(
            f"There is no file {name}. For a dataset on the Hub, write name, name:split or name:config:split."
        )
    return parts["name"], parts["config"], parts["split"]


def _load(name: str, place: str, config: str | None, split: str | None) -> datasets.Dataset:
    try:
        return datasets.load_dataset(place, config, split=split or "train")
    except (OSError, ValueError, RuntimeError) as error:
        absent = "" if Path(place).exists() else f"There is no file {place}, and from the Hub "
        raise DataError(f"{absent}{name} cannot be loaded: {error}") from error
