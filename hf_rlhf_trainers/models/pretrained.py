"""The transformers class and model for a saved folder in any checkpoint format, with every weight accounted for."""

import copy
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForSequenceClassification, GenerationConfig, PreTrainedModel
from transformers.configuration_utils import PreTrainedConfig
from transformers.models.auto import modeling_auto as auto
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, GENERATION_CONFIG_NAME, WEIGHTS_NAME

from ..checkpoints.folder import SavedFolder
from ..checkpoints.formats import STOCK_HEAD, backbone_prefix, read_backbone
from ..checkpoints.lineage import forget_name, remember_source
from ..checkpoints.names import BASE_FOLDER, PICKLED_HEAD_NAME, TRAINABLE_NAME
from ..checkpoints.tensor_files import read_tensors, tensor_shapes
from ..checkpoints.trainable import frozen_digest, load_trainable, origin
from ..checkpoints.weights import absent_parameters
from ..distributed.sharding import full_tensor, has_shards, loading_with, without_weights
from ..introspection import Model, check_has_decoder, head_names, is_language_model
from .normalization import Normalization
from .options import Loading
from .quantization import (
    cast_dequantized,
    dequantizing,
    is_quantized,
    keep_dequantized,
    quantization_config,
    saved_quantization_config,
)
from .towers import drop_towers, has_text_only_class, in_towers

_BASE_HINT = " If it holds only trainable parameters, pass base_model."


@dataclass
class Opened:
    """A model without its adapter.

    Attributes:
        source: Where its weights were read.
        missing: The tensors that were not there, and so are random.
        misshapen: Those that were there in another shape, likewise.
        overwritten: If only trainable parameters were saved, the values that their base has for them.
    """

    model: PreTrainedModel
    source: SavedFolder
    missing: set[str]
    misshapen: set[str]
    overwritten: dict[str, torch.Tensor] = field(default_factory=dict)

    def check(self, may_be_new: Collection[str] = ()) -> None:
        """Raise if a tensor is random, unless it belongs to a module with one of these names."""
        errors = ("holds {} in another shape than its config says", "lacks {}")
        for names, error in zip((self.misshapen, self.missing), errors, strict=True):
            if lost := sorted(name for name in names if not {*may_be_new, "pooler"} & set(name.split("."))):
                hint = _BASE_HINT if self.source.file(PICKLED_HEAD_NAME) else ""
                raise ValueError(f"{self.source.place(lost[0])} {error.format(lost[:5])}.{hint}")


def language_model_class(config: PreTrainedConfig) -> Any:
    """The auto class of the language model that `config` describes, with any towers that it was published with."""
    check_has_decoder(config)
    if config.is_encoder_decoder:
        return auto.AutoModelForSeq2SeqLM
    names_text_class = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type) in (config.architectures or ())
    is_multimodal = config.model_type in auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES and not names_text_class
    return auto.AutoModelForMultimodalLM if is_multimodal else auto.AutoModelForCausalLM


def backbone_class(config: PreTrainedConfig) -> Any:
    """`AutoModel`, or for an architecture without a bare class, such as Llama 4, the language model's."""
    if type(config) in auto.MODEL_MAPPING or "AutoModel" in getattr(config, "auto_map", ()):
        return auto.AutoModel
    return language_model_class(config)


def has_classifier(config: PreTrainedConfig) -> bool:
    """Whether `AutoModelForSequenceClassification` opens the architecture."""
    in_remote_code = "AutoModelForSequenceClassification" in getattr(config, "auto_map", ())
    return in_remote_code or type(config) in auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def has_score_layer(config: PreTrainedConfig) -> bool:
    """Whether the architecture's classifier is its backbone and one `score` layer without a bias, as decoders' are."""
    if type(config) not in auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return False
    classifier_class = auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    with without_weights():
        classifier = classifier_class(copy.deepcopy(config))  # type: ignore[operator]
    score = getattr(classifier, STOCK_HEAD, None)
    return head_names(classifier) == [STOCK_HEAD] and isinstance(score, nn.Linear) and score.bias is None


def open_model(auto_class: Any, saved: SavedFolder, loading: Loading) -> Opened:
    """Load the full model in `saved`, the base of its adapter, or its trainable parameters on their base."""
    metadata, base = saved.metadata, base_of(saved, loading)
    is_named = loading.base_model or saved.adapter_config.get("base_model_name_or_path")
    loading = replace(loading, base_model=None, dtype=loading.dtype or metadata.dtype)
    if base is None:
        return _open_full(auto_class, saved, loading, None)
    loading = replace(loading, **dequantizing(base, loading))  # As it was in training.
    if not saved.adapter_config:
        opened = _open_trainable(auto_class, saved, base, loading)
    else:
        opened = open_model(auto_class, base, _quantized_as_trained(saved, base, loading))
        if not is_named:
            forget_name(opened.model)  # The checkpoint may be deleted, so later saves need their own copy.
        if metadata.pad_token_id is not None:
            opened.model.config.get_text_config().pad_token_id = metadata.pad_token_id
        restore_normalization(opened.model, saved)
    _take_generation_config(opened.model, saved)
    return opened


def base_of(saved: SavedFolder, loading: Loading) -> SavedFolder | None:
    """The model that `saved` builds on, or None if it is a full one."""
    is_partial = saved.adapter_config or saved.metadata.base_model
    if loading.base_model is not None:
        if not is_partial and not (saved.file(PICKLED_HEAD_NAME) and saved.file(WEIGHTS_NAME)):
            raise ValueError(f"base_model was given, but {saved} is a full model, not an adapter.")
        name: Any = loading.base_model
    elif not is_partial:
        if saved.is_local and not saved.file(CONFIG_NAME):
            hint = _BASE_HINT if saved.stored else ""
            raise ValueError(f"{Path(saved.name, CONFIG_NAME)} is missing.{hint}")
        return None
    elif not (name := saved.adapter_config.get("base_model_name_or_path") or saved.metadata.base_model):
        if (inside := saved.subfolder(BASE_FOLDER)).file(CONFIG_NAME):
            return inside
        raise ValueError(f"The adapter at {saved} does not name its base model. Pass base_model.")
    place = {"revision": saved.adapter_config.get("revision"), **(saved.metadata.base_place or {})}
    base = saved.elsewhere(name, **{} if loading.base_model else place)
    lost = OSError(f"{saved} builds on {name}, which cannot be found. If it has moved, pass base_model.")
    try:
        is_adapter, is_full = bool(base.adapter_config), base.file(CONFIG_NAME) is not None
    except OSError as error:
        raise lost from error
    if not is_adapter and not is_full:  # Offline, a name that is nowhere is no error by itself.
        raise lost
    if is_adapter and is_full and base.stored:  # An adapter was saved into its base's folder.
        base.adapter_config = {}
    elif Path(name).resolve() == Path(saved.name).resolve():
        raise ValueError(f"{saved} names itself as its base model, but holds no full model. Pass base_model.")
    elif is_adapter:
        raise ValueError(f"The base of {saved}, {name}, is an adapter itself. Merge that with `hf-rlhf export`.")
    return base


def read_config(saved: SavedFolder, loading: Loading) -> PreTrainedConfig:
    """The config of a model, or of an adapter's base."""
    base = base_of(saved, loading)
    if base is not None and not saved.metadata.base_model:
        return read_config(base, replace(loading, base_model=None))
    return AutoConfig.from_pretrained(saved.name, trust_remote_code=loading.trust_remote_code, **saved.hub_options)


def build_model(auto_class: Any, config: PreTrainedConfig, **options: Any) -> PreTrainedModel:
    """A model with random weights. It is no longer the model that `config` may have been read from."""
    model = auto_class.from_config(copy.deepcopy(config), **{"trust_remote_code": False, **options})
    forget_name(model)
    return model


def restore_normalization(model: Model, saved: SavedFolder) -> None:
    """Give the model's config the reward statistics that were saved beside its weights."""
    Normalization(**saved.metadata.normalization or {}).store(model.config)


def _open_full(auto_class: Any, saved: SavedFolder, loading: Loading, config: PreTrainedConfig | None) -> Opened:
    options = {"dtype": loading.dtype or "auto", **loading.model_options}
    if (quantization := _quantization(saved, loading)) is not None:
        options["quantization_config"] = quantization
        if auto_class is AutoModelForSequenceClassification and loading.quantization_config is None:
            quantization.llm_int8_skip_modules = _layers_of_a_deep_head(read_config(saved, loading), loading)
    if saved.is_local:
        for file in saved.stored_files:
            tensor_shapes(file)  # transformers would not say which file is damaged.
    # transformers would not find tensors under a wrapper's prefix, and would load an adapter that it finds.
    reads_itself = bool(backbone_prefix(saved.stored) or saved.file(ADAPTER_CONFIG_NAME))
    if reads_itself or config is not None:
        config = options["config"] = config or read_config(saved, loading)
        for name in [name for name in loading.model_options if hasattr(config, name)]:
            setattr(config, name, options.pop(name))
    options |= {"ignore_mismatched_sizes": True, "output_loading_info": True}

    sharding = nullcontext() if loading.deepspeed is None else loading_with(loading.deepspeed)
    with sharding, _without_load_report():  # It would call a new head an accident; `Opened.check` finds a real one.
        if reads_itself:  # With `key_mapping` instead, saving would put the prefix back.
            with without_weights():
                model = build_model(auto_class, options["config"], trust_remote_code=loading.trust_remote_code)
            model, report = cast(Any, type(model)).from_pretrained(None, state_dict=read_backbone(saved), **options)
            model.name_or_path = model.config.name_or_path = saved.name
            _take_generation_config(model, saved)
        else:
            options |= {"trust_remote_code": loading.trust_remote_code, **saved.hub_options}
            model, report = auto_class.from_pretrained(saved.name, **options)
    cast_dequantized(model, saved)
    keep_dequantized(model)
    missing, misshapen = set(report["missing_keys"]), {name for name, *_ in report["mismatched_keys"]}
    is_in_tower = in_towers(model)
    towers = {name for name, _ in model.named_parameters() if is_in_tower(name)}
    if towers and towers <= missing and has_text_only_class(model):  # They were removed, and the config left as it was.
        missing = {name for name in missing if not is_in_tower(name)}
        drop_towers(model)
    remember_source(model, saved)
    return Opened(model, saved, missing, misshapen)


def _open_trainable(auto_class: Any, saved: SavedFolder, base: SavedFolder, loading: Loading) -> Opened:
    if _quantization(saved, loading) is not None:
        raise ValueError(
            f"{saved} holds only trainable parameters, so it cannot be loaded quantised. Make a full model with "
            "`hf-rlhf export` first."
        )
    metadata = saved.metadata
    file = saved.required(TRAINABLE_NAME if metadata.base_model else WEIGHTS_NAME)
    if base_of(base, loading) is None and metadata.base_model:
        opened = _open_full(auto_class, base, loading, read_config(saved, replace(loading, base_model=base.name)))
    else:
        opened = open_model(auto_class, base, loading)
    model = opened.model
    tensors = _fit_names(model, read_tensors(file))
    state = model.state_dict(keep_vars=True)
    loaded = (name for name in tensors if name in state and not state[name].is_meta)
    opened.overwritten = {name: full_tensor(state[name]) for name in loaded}
    load_trainable(model, tensors, file)
    frozen = set(absent_parameters(model, tensors))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in frozen)
    opened.missing, opened.misshapen = opened.missing & frozen, opened.misshapen & frozen

    is_comparable = metadata.frozen_digest and _is_as_saved(model, saved) and not opened.missing | opened.misshapen
    if is_comparable and frozen_digest(model, model.state_dict(), tensors) != metadata.frozen_digest:
        raise ValueError(
            f"The frozen weights of {base} are not those that {file} was trained with. Pass the right base_model."
        )
    restore_normalization(model, saved)
    vars(model)["trainable_origin"] = origin(model)._replace(names=origin(model).names.union(tensors))
    remember_source(model, saved)
    model.name_or_path = model.config.name_or_path = saved.name
    return opened


def _fit_names(model: PreTrainedModel, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A task model's tensors for the bare backbone, which has neither the prefix nor the head."""
    prefix = f"{model.base_model_prefix}."
    if model.base_model is not model or not any(name.startswith(prefix) for name in tensors):
        return tensors
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _is_as_saved(model: PreTrainedModel, saved: SavedFolder) -> bool:
    is_whole = not has_shards(model) and not any(parameter.is_meta for parameter in model.parameters())
    is_same_class = saved.json(CONFIG_NAME).get("architectures") == [type(model).__name__]
    is_same_dtype = str(model.dtype) == f"torch.{saved.metadata.dtype}"
    return is_whole and is_same_class and is_same_dtype and not is_quantized(model)


def _quantized_as_trained(saved: SavedFolder, base: SavedFolder, loading: Loading) -> Loading:
    choices = (loading.load_in_4bit, loading.load_in_8bit, loading.quantization_config)
    settings = saved.metadata.quantization
    if settings is None or choices != (None, None, None) or base.json(CONFIG_NAME).get("quantization_config"):
        return loading
    return replace(loading, quantization_config=saved_quantization_config(settings))


def _quantization(saved: SavedFolder, loading: Loading) -> Any:
    if not (loading.load_in_4bit or loading.load_in_8bit):
        return loading.quantization_config
    dtype = loading.dtype
    if dtype in (None, "auto"):
        dtype = read_config(saved, loading).dtype or torch.float32
    compute_dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    return quantization_config(4 if loading.load_in_4bit else 8, compute_dtype)


def _layers_of_a_deep_head(config: PreTrainedConfig, loading: Loading) -> list[str] | None:
    """An encoder's pooler and head train whole, and transformers leaves only the last layer unquantised by itself."""
    with without_weights():
        model = build_model(AutoModelForSequenceClassification, config, trust_remote_code=loading.trust_remote_code)
    owners = {*head_names(model), "pooler"}
    linear = (name for name, module in model.named_modules() if isinstance(module, nn.Linear))
    layers = [name for name in linear if owners & {*name.split(".")}]
    return layers if len(layers) > 1 else None


def _take_generation_config(model: PreTrainedModel, saved: SavedFolder) -> None:
    if is_language_model(model) and saved.file(GENERATION_CONFIG_NAME):
        model.generation_config = GenerationConfig.from_pretrained(saved.name, **saved.hub_options)


@contextmanager
def _without_load_report() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(max(verbosity, logging.ERROR))
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
