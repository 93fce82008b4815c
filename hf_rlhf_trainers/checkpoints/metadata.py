"""The small JSON file that says how a saved model was trained to read its input."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from transformers.utils import cached_file

METADATA_NAME = "hf_rlhf_trainers.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Metadata:
    """What the stock files leave out.

    Attributes:
        max_length: The length that rows were cut to, or None.
        dtype: The backbone's dtype, which an adapter's folder does not record.
        pad_token_id: The config's pad token, likewise.
    """

    max_length: int | None = None
    dtype: str | None = None
    pad_token_id: int | None = None

    def save(self, folder: str | Path) -> None:
        """Write the file into `folder`."""
        content = json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2)
        (Path(folder) / METADATA_NAME).write_text(content + "\n", encoding="utf-8")

    @classmethod
    def load(cls, name: str | Path) -> "Metadata":
        """Read the file from a folder or a Hub repository. A model that we did not save gets the defaults."""
        path = cached_file(name, METADATA_NAME, _raise_exceptions_for_missing_entries=False)
        if path is None:
            return cls()
        try:
            content = json.loads(Path(path).read_text(encoding="utf-8"))
            newer = content["format_version"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged: {error!r}") from error
        if newer:
            raise ValueError(f"{path} has format version {content['format_version']}; upgrade hf-rlhf-trainers.")
        return cls(**{field.name: content.get(field.name) for field in fields(cls)})
