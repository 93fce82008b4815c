"""The model card that a run's folder gets."""

from importlib.metadata import version
from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData
from torch import nn

from .. import __version__

_LIBRARIES = ("trl", "transformers", "torch", "datasets", "tokenizers")


def model_card(model: nn.Module, method: str, name: str, dataset: str | None, tags: list[str]) -> ModelCard:
    """A card with TRL's metadata. A base model on this machine is not named."""
    source = str(getattr(model, "name_or_path", None) or "")
    base = None if not source or Path(source).is_dir() else source
    tags = list(dict.fromkeys(["generated_from_trainer", *tags, "hf-rlhf-trainers"]))
    data = ModelCardData(base_model=base, datasets=dataset, library_name="transformers", model_name=name, tags=tags)
    origin = (f" from `{base}`" if base else "") + (f" on `{dataset}`" if dataset else "")
    versions = "".join(f"- {library} {version(library)}\n" for library in _LIBRARIES)
    return ModelCard(
        f"---\n{data.to_yaml()}\n---\n\n# {name}\n\nThis model was trained{origin} with TRL's settings for {method}, "
        f"by hf_rlhf_trainers {__version__}.\n\n## Framework versions\n\n{versions}"
    )
