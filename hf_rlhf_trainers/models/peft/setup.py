"""peft adapters whose checkpoints hold everything that training changed."""

import copy
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from peft import PeftConfig, PeftModel, get_peft_config, get_peft_model
from torch import nn
from transformers import PreTrainedModel

from ...checkpoints.lineage import changed_since_loading, find_revision, forget_name, hub_options, source_of
from ...distributed.sharding import agree_on_new_weights, gathered, has_shards, loading_with
from ...introspection import head_names, is_encoder_decoder, is_language_model, is_peft_model, unwrap_peft
from ...wrapper import InnerModel
from ..options import AdapterConfig
from ..precision import upcast_adapter
from .targets import fit_new_targets, unmatched_names

logger = logging.getLogger(__name__)

BACKBONE_TASK = "FEATURE_EXTRACTION"


def language_task(model: nn.Module) -> str:
    """peft's `task_type` for a language model or a bare backbone."""
    if not is_language_model(model):
        return BACKBONE_TASK
    return "SEQ_2_SEQ_LM" if is_encoder_decoder(model) else "CAUSAL_LM"


def changes_its_base(config: PeftConfig) -> bool:
    """Whether a new adapter moves a part of the base's weights into itself, as PiSSA does."""
    start = getattr(config, "init_lora_weights", None)
    return str(start).lower().startswith(("pissa", "olora", "corda", "astra", "loftq", "lora_ga"))


def add_adapter(
    model: InnerModel,
    peft_config: AdapterConfig,
    task_type: str,
    new_token_ids: Sequence[int] = (),
    adapts_towers: bool = False,
) -> PeftModel:
    """Wrap `model` in a new adapter, from a `PeftConfig` or its dict.

    A classifier's head trains with it, and so do the embeddings of `new_token_ids`. Vision and audio towers get no
    adapter, unless it `adapts_towers`.
    """
    if isinstance(model, PeftModel):
        raise ValueError("The model already has an adapter. Leave out peft_config to go on training that one.")
    if isinstance(peft_config, Mapping):
        config = get_peft_config({"peft_type": "LORA", **peft_config})
    else:
        config = copy.deepcopy(peft_config)
    if task_type == BACKBONE_TASK and config.task_type == "SEQ_CLS":  # What a reward model's adapter is usually given.
        config.task_type = None
    if config.task_type not in (None, task_type):
        raise ValueError(f"peft_config has task_type={config.task_type}; this model needs {task_type!r}.")
    config.task_type, config.inference_mode = task_type, False
    if task_type == "SEQ_CLS" and hasattr(config, "modules_to_save"):
        # peft knows heads by two names only; a pooler may be as new as the layer above it.
        pooler = ["pooler"] if getattr(model.base_model, "pooler", None) is not None else []
        config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), *head_names(model), *pooler]))
    fit_new_targets(config, model, adapts_towers)
    unmatched = unmatched_names(config, model)
    if new_token_ids:
        _train_tokens(config, model, new_token_ids)
    _check_lineage(model, config)
    adapted = wrap_in_adapter(model, config)  # It raises if nothing at all matches.
    for option, names in unmatched.items():
        logger.warning(f"{option} has names that match nothing in the model, and so train nothing: {names}.")
    return adapted


def wrap_in_adapter(model: PreTrainedModel, config: PeftConfig) -> PeftModel:
    """`get_peft_model`, with the adapter's weights in fp32 and the same in every process."""
    config.revision = hub_options(model).get("revision")
    with ExitStack() as stack:
        if getattr(config, "trainable_token_indices", None) and has_shards(model):  # peft gathers these on CUDA only.
            ends = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
            stack.enter_context(gathered(weight for end in ends for weight in end.parameters()))
            stack.enter_context(loading_with(None))
        adapted = get_peft_model(model, config)
    if config.is_prompt_learning and adapted.word_embeddings is None:  # peft looked for them in Llama 4's tower.
        adapted.word_embeddings = model.get_input_embeddings()
    upcast_adapter(adapted)
    agree_on_new_weights(adapted)
    return adapted


@contextmanager
def keeping_trainable(model: nn.Module) -> Iterator[None]:
    """peft changes which parameters train whenever it adds or switches an adapter."""
    trainable = {id(parameter) for parameter in model.parameters() if parameter.requires_grad}
    try:
        yield
    finally:
        for parameter in model.parameters():
            parameter.requires_grad_(id(parameter) in trainable)


def check_checkpointing(model: nn.Module) -> None:
    """Raise if the model's adapter cannot work with gradient checkpointing. peft checks only while it is added."""
    if is_peft_model(model) and model.active_peft_config.peft_type == "PREFIX_TUNING":
        raise ValueError(
            "Prefix tuning passes its prefix through the key-value cache, so it does not work with gradient "
            "checkpointing. Set gradient_checkpointing=False."
        )


def check_head_is_saved(model: nn.Module) -> None:
    """Raise unless the adapter's checkpoint will hold the layer that gives the score."""
    base, name = unwrap_peft(model), score_layer_name(model)
    parts = name.split(".")
    owners = (base.get_submodule(".".join(parts[:depth])) for depth in range(1, len(parts) + 1))
    if not any("modules_to_save" in owner._modules for owner in owners):
        raise ValueError(
            f"The adapter would neither train nor save the reward head. Build it with task_type='SEQ_CLS' and "
            f"modules_to_save=[{parts[0]!r}], or give the trainer the plain model and a peft_config."
        )


def score_layer_name(model: nn.Module) -> str:
    """The name of the last linear layer outside a classifier's backbone."""
    base = unwrap_peft(model)
    layers = (layer for head in head_names(base) for layer in getattr(base, head).named_modules(prefix=head))
    names = [name for name, layer in layers if isinstance(layer, nn.Linear)]
    if not names:
        raise ValueError(f"{type(base).__name__} has no linear head to give a score.")
    return names[-1]


def _check_lineage(model: PreTrainedModel, config: PeftConfig) -> None:
    """A model keeps its name when it is trained or has an adapter merged, and the name says nothing of its revision."""
    saved_modules = set(getattr(config, "modules_to_save", None) or ())
    frozen = {name for name, _ in model.named_parameters() if saved_modules.isdisjoint(name.split("."))}
    find_revision(model, frozen, config.revision)
    if changed_since_loading(model, source_of(model), frozen):
        logger.warning(
            f"The model's weights are no longer those of {model.name_or_path}, so its adapter is saved with a copy of "
            "them."
        )
        forget_name(model)


def _train_tokens(config: Any, model: PreTrainedModel, token_ids: Sequence[int]) -> None:
    """Make `config` train these rows of the input and output embeddings, unless it trains all their rows."""
    if not hasattr(config, "trainable_token_indices"):
        raise ValueError(
            f"The chat template brings new tokens, whose embeddings a {type(config).__name__} adapter cannot learn. "
            "Use LoRA."
        )
    names = {module: name for name, module in model.named_modules()}
    embedding, projection = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = projection is not None and projection.weight is embedding.weight
    asked = config.trainable_token_indices or {}
    indices = dict(asked) if isinstance(asked, Mapping) else {names[embedding]: asked}

    def named_in(suffixes: Iterable[str] | None, layer: nn.Module) -> str | None:
        return next((suffix for suffix in suffixes or () if f".{names[layer]}".endswith(f".{suffix}")), None)

    layers = [layer for layer in (embedding, projection) if layer is not None]
    whole = [layer for layer in layers if named_in(config.modules_to_save, layer)]
    if is_tied and whole:  # peft unties them, and its copy of one does not teach the others.
        modules = model.named_modules(remove_duplicate=False)
        tied = [name for name, module in modules if getattr(module, "weight", None) is embedding.weight]
        config.modules_to_save = list(dict.fromkeys([*config.modules_to_save, *tied]))
        return
    for layer in layers[:1] if is_tied else layers:  # peft follows a tie by itself.
        if layer not in whole:
            name = named_in(indices, layer) or names[layer]
            indices[name] = sorted({*indices.get(name, ()), *token_ids})
    config.trainable_token_indices = indices or None
