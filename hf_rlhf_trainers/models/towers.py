"""Models that are published with a vision or an audio tower beside their text decoder."""

from collections.abc import Callable

from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.models.auto import modeling_auto as auto

from ..distributed.sharding import without_weights
from ..introspection import head_names, is_encoder_decoder, is_language_model, text_config, unwrap_peft

TEXT_INPUTS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "labels", "shift_labels"}
TEXT_INPUTS |= {"token_type_ids", "mm_token_type_ids"}

# What the classes of one architecture call its text decoder and its vocabulary projection.
_DECODER_NAMES = ("model.language_model", "language_model.model", "language_model", "model")
_PROJECTION_NAMES = ("lm_head", "language_model.lm_head")


def decoder_name(model: PreTrainedModel) -> str:
    """The name of the innermost transformers model that holds the token embeddings; empty if that is `model`."""
    embedding = model.get_input_embeddings()
    inner = ((name, module) for name, module in model.named_modules() if isinstance(module, PreTrainedModel))
    return [name for name, module in inner if embedding in module.modules()][-1]


def tower_names(model: nn.Module) -> list[str]:
    """The names of the modules and weights that text never reaches: all beside the text decoder but the task's head."""
    model = unwrap_peft(model)
    if not isinstance(model, PreTrainedModel) or is_encoder_decoder(model) or text_config(model) is model.config:
        return []
    try:
        path = decoder_name(model).split(".")
    except NotImplementedError:  # It has no token embeddings, so it is no text model.
        return []
    heads = [] if model.can_generate() else [getattr(model, name) for name in head_names(model)]
    heads, names = [*heads, model.get_output_embeddings()], []
    for depth, step in enumerate(filter(None, path)):
        parent = model.get_submodule(".".join(path[:depth]))
        if depth and is_language_model(parent):  # A whole text model, with its own head.
            break
        children = [name for name, child in parent.named_children() if child not in heads and [*child.parameters()]]
        weights = [name for name, _ in parent.named_parameters(recurse=False)]
        names += [".".join([*path[:depth], name]) for name in (*children, *weights) if name != step]
    return names


def in_towers(model: nn.Module) -> Callable[[str], bool]:
    """A test of whether a module's or a tensor's name lies in one of the model's towers."""
    prefixes = tuple(f"{name}." for name in tower_names(model))
    return lambda name: f"{name}.".startswith(prefixes)


def tower_weights(model: nn.Module) -> list[nn.Parameter]:
    """The towers' parameters, with those of any adapter on them."""
    is_in_tower = in_towers(model)
    return [weight for name, weight in unwrap_peft(model).named_parameters() if is_in_tower(name)]


def renaming_for(model: PreTrainedModel) -> Callable[[str], str]:
    """A function from a name in any class of the architecture to the name that the same thing has in `model`.

    Those classes are the bare backbone, the task models, and each of these with and without its towers.
    """
    modules = dict(model.named_modules())
    renamed: dict[str, str] = {}
    if not is_encoder_decoder(model):
        decoder = decoder_name(model)
        for root in _DECODER_NAMES:
            renamed |= {f"{root}.{part}": f"{decoder}.{part}".lstrip(".") for part in modules[decoder]._modules}
        if projection := [name for name in _PROJECTION_NAMES if name in modules]:
            renamed |= dict.fromkeys(_PROJECTION_NAMES, projection[0])
    if model.base_model is model and not model.can_generate():
        renamed |= {f"{model.base_model_prefix}.{part}": part for part in model._modules}

    def rename(name: str) -> str:
        old = next((old for old in renamed if f"{name}.".startswith(f"{old}.")), None)
        return name if old is None or name in modules else renamed[old] + name.removeprefix(old)

    return rename


def has_text_only_class(model: PreTrainedModel) -> bool:
    """Whether `model` is a language model with towers, and `AutoModelForCausalLM` opens its folder without them."""
    if not tower_names(model) or not is_language_model(model):
        return False
    own_class = auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(model.config.model_type)
    return auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model.config.model_type) not in (None, own_class)


def drop_towers(model: PreTrainedModel) -> None:
    """Turn a language model into the text-only class of its architecture, in place, so that its holders follow."""
    with without_weights():
        text_only = AutoModelForCausalLM.from_config(text_config(model))
    text_only.model, text_only.lm_head = model.get_submodule(decoder_name(model)), model.get_output_embeddings()
    text_only.name_or_path = text_only.config.name_or_path = model.name_or_path
    text_only.generation_config, text_only.training = model.generation_config, model.training
    model.__class__ = type(text_only)
    vars(model).update(vars(text_only))
