"""Whether the model that a checkpoint would name as its base has the weights that it leaves out."""

from collections.abc import Collection
from typing import Any

import torch
from transformers import PreTrainedModel

from ..distributed.sharding import is_sharded
from .folder import SavedFolder
from .tensor_files import read_first_rows, tensor_shapes


def forget_name(model: Any) -> None:
    """Keep checkpoints from naming as their base a model that does not have this one's weights."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.name_or_path = module.config.name_or_path = ""
            vars(module).pop("trainable_origin", None)


def changed_since_loading(model: Any, source: str, names: Collection[str], or_resized: bool = False) -> list[str]:
    """Those of the parameters called `names` whose first row is no longer what the model at `source` has.

    Only what is cheap to know counts: tensors that are stored under their own names, in files that are on this machine.
    """
    try:
        files = SavedFolder(source, local_files_only=True).stored_files if source else []
    except (OSError, ValueError):
        return []
    prefix, changed = f"{getattr(model, 'base_model_prefix', '')}.", []
    live = {
        name.removeprefix(prefix): weight
        for name, weight in model.named_parameters()
        if name in names and type(weight) is torch.nn.Parameter and not weight.is_meta and not is_sharded(weight)
    }
    for file in files:
        shapes = {name: shape for name, shape in tensor_shapes(file).items() if name.removeprefix(prefix) in live}
        for name, stored in read_first_rows(file, shapes).items():
            weight = live[name.removeprefix(prefix)]
            if shapes[name] != weight.shape:
                changed += [name] * or_resized
            elif not _is_rounding_of(torch.atleast_1d(weight.detach())[:1].cpu(), stored):
                changed.append(name)
    return changed


def _is_rounding_of(weight: torch.Tensor, stored: torch.Tensor) -> bool:
    """A weight may have been loaded in half precision, and widened again since."""
    dtypes = (weight.dtype, torch.bfloat16, torch.float16)
    return any(torch.equal(weight, stored.to(dtype).to(weight.dtype)) for dtype in dtypes)
