"""A saved model, in a folder or on the Hub."""

import json
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeGuard

from torch import Tensor
from transformers import utils

from .atomic import finish_interrupted_save
from .metadata import Metadata
from .names import ARGUMENTS_NAME, METADATA_NAME
from .tensor_files import read_tensors, tensor_shapes

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_INDEXES = {utils.SAFE_WEIGHTS_NAME: utils.SAFE_WEIGHTS_INDEX_NAME, utils.WEIGHTS_NAME: utils.WEIGHTS_INDEX_NAME}


class SavedFolder:
    """Finds a model's files in a folder or, with any of `HUB_OPTIONS`, downloads those that are asked for."""

    def __init__(self, name: str | os.PathLike[str], **hub_options: Any) -> None:
        self.name, self.hub_options = os.fspath(name), hub_options
        self.is_local = bool(self.name) and Path(self.name).is_dir()
        if self.is_local:
            if subfolder := hub_options.pop("subfolder", None):
                self.name = str(Path(self.name, subfolder))
            finish_interrupted_save(self.name)

    def __str__(self) -> str:
        return self.name

    def file(self, *names: str) -> Path | None:
        """The first of these files that there is, or None."""
        options = {"_raise_exceptions_for_missing_entries": False, **self.hub_options}
        paths = (utils.cached_file(self.name, name, **options) for name in names)
        return next((Path(path) for path in paths if path), None)

    def required(self, *names: str) -> Path:
        """As `file`, for a file without which the save is not whole."""
        if (path := self.file(*names)) is None:
            raise ValueError(f"{Path(self.name, names[0])} is missing.")
        return path

    def json(self, name: str) -> dict[str, Any]:
        """The content of a JSON file, which is empty if there is no such file."""
        if (path := self.file(name)) is None:
            return {}
        try:
            return dict(json.loads(path.read_text(encoding="utf-8")))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from error

    def subfolder(self, name: str) -> "SavedFolder":
        """A model that lies inside this one's folder."""
        subfolder = "/".join(filter(None, (self.hub_options.get("subfolder"), name)))
        return SavedFolder(self.name, **{**self.hub_options, "subfolder": subfolder})

    def elsewhere(self, name: str | os.PathLike[str], **place: str | None) -> "SavedFolder":
        """Another model, at its own `revision` and `subfolder`, reached with the same cache and credentials."""
        options = {key: value for key, value in self.hub_options.items() if key not in ("revision", "subfolder")}
        return SavedFolder(name, **options, **{key: value for key, value in place.items() if value})

    @property
    def is_foreign(self) -> bool:
        """Whether another library saved it."""
        return self.file(METADATA_NAME, ARGUMENTS_NAME) is None

    @property
    def has_parts(self) -> bool:
        """Whether it is a checkpoint that should hold our own state too, such as the reference."""
        return not self.is_foreign and not self.json(ARGUMENTS_NAME).get("save_only_model")

    @cached_property
    def metadata(self) -> Metadata:
        """Our settings, or the defaults."""
        file = self.file(METADATA_NAME)
        return Metadata() if file is None else Metadata.read(file)

    @cached_property
    def adapter_config(self) -> dict[str, Any]:
        """The content of an adapter's config. Empty for any other model."""
        return self.json(utils.ADAPTER_CONFIG_NAME)

    @property
    def adapter_file(self) -> Path:
        """An adapter's weights."""
        return self.required(utils.ADAPTER_SAFE_WEIGHTS_NAME, utils.ADAPTER_WEIGHTS_NAME)

    @cached_property
    def stored(self) -> dict[str, str]:
        """The name of the file that holds each tensor of a full model. Empty if there is no such model."""
        for single, index in _INDEXES.items():
            if (file := self.file(single)) is not None:
                return dict.fromkeys(tensor_shapes(file), single)
            if shards := self.json(index).get("weight_map"):
                return dict(shards)
        return {}

    @property
    def stored_files(self) -> list[Path]:
        """The files of a full model."""
        return [self.required(name) for name in sorted(set(self.stored.values()))]

    def read(self, wanted: Callable[[str], object] = lambda _name: True) -> dict[str, Tensor]:
        """A full model's tensors whose names are `wanted`."""
        names = {name for name in self.stored if wanted(name)}
        files = map(self.required, sorted({self.stored[name] for name in names}))
        return {name: tensor for file in files for name, tensor in read_tensors(file, names).items()}

    def place(self, tensor_name: str) -> Path:
        """For an error: the file that holds a full model's tensor, or else the one that should list it."""
        if name := self.stored.get(tensor_name):
            return Path(self.name, name)
        listing = self.file(*(name for pair in _INDEXES.items() for name in pair))
        return Path(self.name, utils.SAFE_WEIGHTS_NAME if listing is None else listing.name)


def is_name(source: object) -> TypeGuard[str | os.PathLike[str]]:
    """Whether `source` is a folder or a Hub name, not a model or a config."""
    return isinstance(source, str | os.PathLike)
