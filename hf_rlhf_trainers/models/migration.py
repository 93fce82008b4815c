"""Shaping a model as the run had it whose checkpoint is resumed, since an optimizer's state fits no other shape.

Such a run may have trained the text-only class of a multimodal model, or have had an adapter on its towers.
"""

import copy
import logging

from peft import PeftModel, inject_adapter_in_model
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME

from ..checkpoints.folder import SavedFolder
from ..checkpoints.formats import ADAPTER_PREFIX
from ..checkpoints.tensor_files import tensor_shapes
from ..introspection import is_peft_model, unwrap_head, unwrap_peft
from .peft.setup import keeping_trainable
from .peft.targets import adapted_modules
from .precision import upcast_adapter
from .reference.hydra import Hydra
from .towers import drop_towers, has_text_only_class, in_towers, renaming_for

logger = logging.getLogger(__name__)

_SELECTIONS = ("target_modules", "exclude_modules", "modules_to_save")


def match_checkpoint(model: nn.Module, saved: SavedFolder, by_name: bool) -> None:
    """Change `model` in place. `by_name` says that the optimizer's state knows an adapter's weights by their names."""
    base, inner = unwrap_peft(model), unwrap_head(model)
    if is_peft_model(inner) and saved.adapter_config:
        names = [name.removeprefix(ADAPTER_PREFIX) for name in tensor_shapes(saved.adapter_file)]
        is_text_only = by_name and list(map(renaming_for(base), names)) != names
        _adapt_towers(inner, list(filter(in_towers(base), names)), saved)
    else:
        is_text_only = saved.json(CONFIG_NAME).get("model_type") == base.config.get_text_config().model_type
    if is_text_only and has_text_only_class(base):
        logger.warning(
            f"{saved} was saved from the text-only class of {type(base).__name__}, so the resumed run uses that class "
            "too."
        )
        for each in [module for module in model.modules() if isinstance(module, PreTrainedModel)]:
            if has_text_only_class(each):  # The policy, and any frozen copy of it.
                drop_towers(each)
        for hydra in (module for module in model.modules() if isinstance(module, Hydra)):
            hydra.rename(renaming_for(base))


def _adapt_towers(model: PeftModel, tensor_names: list[str], saved: SavedFolder) -> None:
    """Give a `PeftModel`'s active adapter the layers that these tensors of its towers belong to."""
    base, name, own = unwrap_peft(model), model.active_adapter, model.active_peft_config
    adapted = (each.split(".") for each in base.state_dict() if name in each.split("."))
    present = tuple({".".join(path[: path.index(name) - 1]) + "." for path in adapted})
    tensor_names = [each for each in tensor_names if not each.startswith(present)]
    suffixes = tuple(saved.adapter_config.get("modules_to_save") or ())
    stored = (each for each, _ in base.named_modules() if any(tensor.startswith(f"{each}.") for tensor in tensor_names))
    copied = [each for each in stored if each.endswith(suffixes)]
    known, config = set(map(id, model.parameters())), copy.copy(own)
    config.target_modules, config.exclude_modules = adapted_modules(base, tensor_names), None
    if not copied and not config.target_modules:
        return
    for option in {"modules_to_save", "target_parameters", "trainable_token_indices"} & {*vars(own)}:
        setattr(config, option, None)
    with keeping_trainable(model):
        if config.target_modules:
            inject_adapter_in_model(config, base, name)
        for each in copied:
            base.set_submodule(each, ModulesToSaveWrapper(base.get_submodule(each), name))
    for weight in model.parameters():
        weight.requires_grad |= id(weight) not in known
    upcast_adapter(model)
    vars(own).update({key: saved.adapter_config.get(key) for key in _SELECTIONS})
    vars(base)["peft_config"] = model.peft_config
    model.peft_config[name] = own
