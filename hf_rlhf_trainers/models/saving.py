"""A transformers model or a `PeftModel` to a folder, and back into the live model."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..checkpoints.folder import SavedFolder
from ..checkpoints.formats import STOCK_HEAD
from ..checkpoints.lineage import hub_options
from ..checkpoints.metadata import Metadata
from ..checkpoints.names import BASE_FOLDER, TRAINABLE_NAME
from ..checkpoints.tensor_files import check_complete, is_shard, read_tensors
from ..checkpoints.trainable import load_trainable, origin, write_trainable
from ..checkpoints.weights import absent_parameters, restore_weights
from ..distributed.sharding import full_state_dict, without_weights
from ..introspection import is_language_model, is_peft_model, text_config, token_tables, unwrap_head, unwrap_peft
from ..wrapper import InnerModel
from .attributes import Attributes
from .normalization import Normalization
from .peft.files import base_weights, restore_adapter, write_adapter, write_prompt_encoder
from .peft.setup import changes_its_base
from .quantization import is_quantized, quantization_settings

logger = logging.getLogger(__name__)


def describe(model: nn.Module, max_length: int | None) -> Metadata:
    """What a reload of `model` has to match."""
    base = unwrap_peft(model)
    # An adapter's own weights may be wider than the frozen base.
    weights = sorted(base.parameters(), key=lambda weight: weight.requires_grad or not weight.is_floating_point())
    normalization = Normalization.of(getattr(base, "config", None))
    attributes = Attributes.of(getattr(base, "config", None)) if is_peft_model(model) else None
    return Metadata(
        max_length=max_length,
        dtype=str(weights[0].dtype).removeprefix("torch."),
        pad_token_id=getattr(text_config(base), "pad_token_id", None),
        normalization=None if normalization == Normalization() else asdict(normalization),
        quantization=quantization_settings(base) if is_peft_model(model) else None,
        base_place=_place(hub_options(base)) if is_peft_model(model) else None,
        attribute_weights=None if attributes is None else attributes.by_name(attributes.weights),
    )


def state_to_save(model: nn.Module, keep: bool = True) -> dict[str, Tensor]:
    """Gather what a save needs of a sharded model, with or without a head of ours: for an adapter, not its base."""
    base = unwrap_peft(model)
    # peft saves the embeddings too if they were resized, and biases if they train. A head of ours may be frozen.
    is_adapter = is_peft_model(model) and bool(base.name_or_path)
    always: tuple[str, ...] = ()
    if is_adapter:
        heads = [model.head] if hasattr(model, "head_name") else []
        ends = [*token_tables(base), *heads]
        always = tuple(f"{name}." for name, module in model.named_modules() if module in ends)

    def is_needed(name: str, tensor: Tensor) -> bool:
        if name.startswith("companions."):
            return False
        if not is_adapter or tensor.requires_grad or name.startswith(always):
            return True
        return not unwrap_head(model).peft_config.keys().isdisjoint(name.split("."))

    return full_state_dict(model, is_needed, keep)


def write_model(
    model: InnerModel,
    state: Mapping[str, Tensor],
    folder: Path,
    metadata: Metadata,
    only_trainable: bool = False,
    score: Tensor | None = None,
    **options: Any,
) -> None:
    """Write `state` as a full model, an adapter or trainable parameters, and then `metadata`.

    Args:
        state: The model's whole state, gathered.
        only_trainable: Leave out the frozen weights of a model without an adapter.
        score: [1, H] the head with which the stock classifier would be this model.
        **options: For `save_pretrained` of a full model.
    """
    if isinstance(model, PeftModel):
        write_adapter(model, state, folder, score)
        complete_adapter(model, state, folder)
    elif only_trainable:
        base, digest = origin(model), write_trainable(model, state, folder)
        metadata = replace(metadata, base_model=base.base, base_place=_place(base.hub_options), frozen_digest=digest)
        _write_generation_config(model, folder)
    else:
        if hollow := [name for name, tensor in state.items() if is_shard(tensor)]:
            raise RuntimeError(f"{hollow[:3]} are sharded. Pass the gathered state_dict, or save through the trainer.")
        stock_head = {} if score is None else {f"{STOCK_HEAD}.weight": score}
        model.save_pretrained(folder, state_dict={**state, **stock_head}, **options)
    metadata.save(folder)


def complete_adapter(model: PeftModel, state: Mapping[str, Tensor], folder: Path) -> None:
    """Add to an adapter's folder what peft leaves out and a reload needs."""
    base = unwrap_peft(model)
    write_prompt_encoder(model, state, folder)
    _write_generation_config(base, folder)
    if getattr(base, "name_or_path", None) == "" and not _write_base(model, state, folder / BASE_FOLDER):
        logger.warning("The checkpoint holds only the adapter, and its base was never saved. Save the base too.")


def restore_model(model: InnerModel, saved: SavedFolder) -> None:
    """Load what `write_model` or the stock classes wrote into a live model of the same build."""
    if isinstance(model, PeftModel):
        restore_adapter(model, read_tensors(saved.adapter_file), saved)
    elif saved.metadata.base_model:
        file = saved.required(TRAINABLE_NAME)
        tensors = read_tensors(file)
        # The run goes on, so everything that trains must be there.
        check_complete(file, tensors, {name: each for name, each in model.named_parameters() if each.requires_grad})
        load_trainable(model, tensors, file)
    elif not is_quantized(model):  # Which cannot have changed.
        restore_weights(model, saved)


def _place(options: Mapping[str, str]) -> dict[str, str] | None:
    return {name: options[name] for name in ("revision", "subfolder") if name in options} or None


def _write_generation_config(model: PreTrainedModel, folder: Path) -> None:
    if is_language_model(model):
        model.generation_config.save_pretrained(folder)


def _write_base(model: PeftModel, state: Mapping[str, Tensor], folder: Path) -> bool:
    """Save the base of an adapter that has none to name, if it can be had back from `state`."""
    base, weights = unwrap_peft(model), base_weights(model, state)
    if is_quantized(base) or changes_its_base(model.active_peft_config):
        return False
    with without_weights():
        unwrapped = type(base)(copy.deepcopy(base.config))
    if absent_parameters(unwrapped, weights):
        return False
    unwrapped.to(base.dtype).load_state_dict(weights, strict=False, assign=True)
    unwrapped.tie_weights()
    unwrapped.save_pretrained(folder)
    return True
