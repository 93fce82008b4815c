"""Whether the model that a checkpoint would name as its base has the weights that it leaves out."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import CacheNotFound, scan_cache_dir
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME

from ..distributed.sharding import is_sharded
from .folder import SavedFolder
from .tensor_files import read_first_rows, tensor_shapes


def remember_source(model: PreTrainedModel, saved: SavedFolder) -> None:
    """Keep with a model where on the Hub it was read, since its name does not say."""
    names = () if saved.is_local else ("cache_dir", "revision", "subfolder")
    vars(model)["hub_options"] = {name: value for name in names if (value := saved.hub_options.get(name))}


def hub_options(model: nn.Module) -> dict[str, Any]:
    """What `remember_source` kept."""
    return getattr(model, "hub_options", {})


def source_of(model: nn.Module) -> SavedFolder | None:
    """Where the model was read, or None if it was built from a config."""
    return SavedFolder(name, **hub_options(model)) if (name := getattr(model, "name_or_path", "")) else None


def vocabulary_as_loaded(model: PreTrainedModel) -> int | None:
    """The vocabulary size where the model was read, or None if that is not known."""
    with suppress(OSError, ValueError, AttributeError):  # A live model's name may lead nowhere.
        if (source := source_of(model)) is not None and source.file(CONFIG_NAME):
            return type(model.config).from_pretrained(source.name, **source.hub_options).get_text_config().vocab_size
    return None


def forget_name(model: nn.Module) -> None:
    """Keep checkpoints from naming as their base a model that does not have this one's weights."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.name_or_path = module.config.name_or_path = ""
            vars(module).pop("trainable_origin", None)
            vars(module).pop("hub_options", None)


def find_revision(model: PreTrainedModel, names: Collection[str], stated: str | None = None) -> None:
    """Find the revision of a model that transformers loaded: the `stated` one, or a cached one with its weights.

    `names` are the parameters that are still as they were loaded.
    """
    if hasattr(model, "hub_options") or (source := source_of(model)) is None or source.is_local:
        return

    def has_weights(folder: SavedFolder) -> bool:
        return bool(_local_files(folder)) and not changed_since_loading(model, folder, names)

    if stated is None and not has_weights(source):
        with suppress(CacheNotFound):
            repositories = (each for each in scan_cache_dir().repos if each.repo_id == source.name)
            commits = sorted(revision.commit_hash for each in repositories for revision in each.revisions)
            stated = next((each for each in commits if has_weights(source.elsewhere(source.name, revision=each))), None)
    remember_source(model, source.elsewhere(source.name, revision=stated))


def changed_since_loading(
    model: PreTrainedModel, source: SavedFolder | None, names: Collection[str], or_resized: bool = False
) -> list[str]:
    """Those of the parameters called `names` whose first row is no longer what the model at `source` has.

    Only what is cheap to know counts: tensors that are stored under their own names, in files that are on this machine.
    """
    prefix, changed = f"{getattr(model, 'base_model_prefix', '')}.", []
    live = {
        name.removeprefix(prefix): weight
        for name, weight in model.named_parameters()
        if name in names and type(weight) is torch.nn.Parameter and not weight.is_meta and not is_sharded(weight)
    }
    for file in [] if source is None else _local_files(source):
        shapes = {name: shape for name, shape in tensor_shapes(file).items() if name.removeprefix(prefix) in live}
        for name, stored in read_first_rows(file, shapes).items():
            weight = live[name.removeprefix(prefix)]
            if shapes[name] != weight.shape:
                changed += [name] * or_resized
            elif not _is_rounding_of(torch.atleast_1d(weight.detach())[:1].cpu(), stored):
                changed.append(name)
    return changed


def _local_files(source: SavedFolder) -> list[Path]:
    try:
        return SavedFolder(source.name, **source.hub_options, local_files_only=True).stored_files
    except (OSError, ValueError):
        return []


def _is_rounding_of(weight: torch.Tensor, stored: torch.Tensor) -> bool:
    """A weight may have been loaded in half precision, and widened again since."""
    dtypes = (weight.dtype, torch.bfloat16, torch.float16)
    return any(torch.equal(weight, stored.to(dtype).to(weight.dtype)) for dtype in dtypes)
