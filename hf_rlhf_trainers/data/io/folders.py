"""The data files in a folder, and the splits that they belong to."""

import re
from pathlib import Path

import datasets
from datasets.data_files import FILES_TO_IGNORE, SPLIT_KEYWORDS
from huggingface_hub import metadata_load

from ..errors import DataError
from .reading import is_data_name

_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}")
_NOT_DATA = ("readme", "license", "licence", "notice", "requirements")


def data_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files at any depth whose names say that they are data, and the others, but for hidden ones and papers."""
    found = sorted(file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    shown = [file for file in found if not any(part.startswith((".", "__", "~$")) for part in file.parts)]
    kept = [file for file in shown if file.name not in FILES_TO_IGNORE and file.stem.lower() not in _NOT_DATA]
    return [file for file in kept if is_data_name(file.name)], [file for file in kept if not is_data_name(file.name)]


def split_files(folder: Path, files: list[Path], config: str | None) -> dict[str, list[Path]]:
    """`files` by split: from the folder's card, or else from their names, by the conventions of the Hub."""
    try:
        if (card := folder / "README.md").is_file() and "configs" in (metadata_load(card) or {}):
            named = datasets.load_dataset_builder(str(folder.absolute()), config).config.data_files
            paths = {str(split): {Path(name).resolve() for name in names} for split, names in named.items()}
            return {split: [file for file in files if (folder / file).resolve() in own] for split, own in paths.items()}
    except (OSError, ValueError) as error:
        raise DataError(str(error).rstrip(".")) from None
    if config not in (None, "default"):
        raise DataError(f"it has no dataset card (README.md) that defines the config {config!r}")
    splits: dict[str, list[Path]] = {}
    for file in files:
        splits.setdefault(_split_of(file), []).append(file)
    if unnamed := splits.pop("", None):
        splits.setdefault("train", unnamed)
    return splits


def _split_of(file: Path) -> str:
    if shard := _SHARD.match(file.as_posix()):
        return shard[1]
    for part in file.parts:
        words = set(re.split(r"[-._ \d]+", part.lower()))
        if found := [str(split) for split, keywords in SPLIT_KEYWORDS.items() if words.intersection(keywords)]:
            return found[-1]
    return ""
