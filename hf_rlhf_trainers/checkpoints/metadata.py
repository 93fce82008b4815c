"""The small JSON file that says what the stock files of a checkpoint leave out."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from .names import METADATA_NAME

FORMAT_VERSION = 1
_ALWAYS_WRITTEN = ("max_length", "dtype", "pad_token_id")


class NewerFormatError(ValueError):
    """A later release wrote the checkpoint, in a format that this one would misread."""


@dataclass(frozen=True)
class HeadSettings:
    """How a model with a head of ours is put together. The head's shapes are those of its tensors.

    Attributes:
        model: The model's class.
        name: The prefix of the head's tensors.
        dropout: The dropout in front of the head.
        is_new: The head has the weights that it was drawn with.
        gives_rewards: `RewardTrainer` has had the model.
        reference: The kind of reference, or None.
        reference_is_saved: The reference has weights that the base cannot supply.
        num_layers_unfrozen: How many top layers train, or None for all.
        beta: How far ILQL heads steer generation.
    """

    model: str
    name: str
    dropout: float | None = None
    is_new: bool = False
    gives_rewards: bool = False
    reference: str | None = None
    reference_is_saved: bool = False
    num_layers_unfrozen: int | None = None
    beta: float | None = None


@dataclass(frozen=True)
class Metadata:
    """The content of the file. A folder that we did not save has the defaults.

    Attributes:
        max_length: The length that rows were cut to, or None.
        dtype: The backbone's dtype, which an adapter's folder does not record.
        pad_token_id: The config's pad token, likewise.
        normalization: The config's `normalize_reward`, `mean` and `std`, likewise.
        quantization: The `BitsAndBytesConfig` of an adapter's base.
        base_model: Where the frozen weights are, if only the trainable ones were saved.
        base_place: The `revision` and `subfolder` of that base, or of an adapter's, on the Hub.
        frozen_digest: A fingerprint of those frozen weights.
        head: The settings of a head in `value_head.safetensors`.
        attribute_weights: The config's, in the order of the head's outputs, for an adapter's folder.
    """

    max_length: int | None = None
    dtype: str | None = None
    pad_token_id: int | None = None
    normalization: dict[str, Any] | None = None
    quantization: dict[str, object] | None = None
    base_model: str | None = None
    base_place: dict[str, str] | None = None
    frozen_digest: str | None = None
    head: HeadSettings | None = None
    attribute_weights: dict[str, float] | None = None

    def save(self, folder: Path) -> None:
        """Write the file into `folder`."""
        values = {name: value for name, value in asdict(self).items() if value is not None or name in _ALWAYS_WRITTEN}
        content = json.dumps({"format_version": FORMAT_VERSION, **values}, indent=2)
        (folder / METADATA_NAME).write_text(content + "\n", encoding="utf-8")

    @classmethod
    def read(cls, file: Path) -> "Metadata":
        """Read the file."""
        try:
            content = json.loads(file.read_text(encoding="utf-8"))
            if content["format_version"] <= FORMAT_VERSION:
                head = HeadSettings(**_known(HeadSettings, content["head"])) if content.get("head") else None
                return cls(**{**_known(cls, content), "head": head})
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{file} is damaged: {error!r}") from error
        raise NewerFormatError(f"{file} has format version {content['format_version']}; upgrade hf-rlhf-trainers.")


def _known(settings_class: type, content: dict[str, Any]) -> dict[str, Any]:
    return {field.name: content[field.name] for field in fields(settings_class) if field.name in content}
