"""Facts about a model, whatever its architecture and whether or not peft or a head of ours wraps it."""

import inspect
from collections.abc import Mapping
from typing import TypeAlias, TypeGuard, cast

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from .data.batches import token_mask
from .data.processors.base import Limits
from .host import on_host, via_host
from .kernels.cross_entropy import IGNORE_INDEX
from .wrapper import InnerModel, ModelWrapper

Model: TypeAlias = InnerModel | ModelWrapper
"""A transformers model, with or without an adapter or a wrapper of ours."""

_NO_LIMIT = 10**9  # Tokenizers without a limit report 1e30.


def is_peft_model(model: nn.Module) -> TypeGuard[PeftModel]:
    """Whether `model` is a `PeftModel`, or wraps one and so answers for it."""
    return isinstance(unwrap_head(model), PeftModel)


def unwrap_head(model: nn.Module) -> InnerModel:
    """The transformers model or `PeftModel` under a head of ours, or `model` itself."""
    return model.pretrained_model if isinstance(model, ModelWrapper) else cast(InnerModel, model)


def unwrap_peft(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside a `PeftModel` and under a head of ours, or `model` itself."""
    inner = unwrap_head(model)
    return cast(PreTrainedModel, inner.get_base_model()) if isinstance(inner, PeftModel) else inner


def text_config(model: nn.Module) -> PreTrainedConfig | None:
    """The config of the model's text part, or None for a module that transformers did not build."""
    config = getattr(model, "config", None)
    return config.get_text_config() if config is not None and hasattr(config, "get_text_config") else None


def is_encoder_decoder(model: nn.Module) -> bool:
    """Whether the model has an encoder and a decoder."""
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def is_language_model(model: nn.Module) -> bool:
    """Whether the model is a transformers model that generates text."""
    return hasattr(model, "can_generate") and bool(unwrap_peft(model).can_generate())


def is_checkpointing(model: nn.Module) -> bool:
    """Whether gradient checkpointing is on, under the name that this release of transformers has for it."""
    names = ("is_activation_checkpointing", "is_gradient_checkpointing")
    return next((bool(getattr(model, name)) for name in names if hasattr(model, name)), False)


def check_reentrant_checkpointing(model: nn.Module) -> None:
    """Raise if a layer that is checkpointed so may read another's keys and values, which then get no gradient."""
    for layer in model.modules():
        options = getattr(vars(layer).get("_gradient_checkpointing_func"), "keywords", {})
        is_reentrant = vars(layer).get("gradient_checkpointing") and options.get("use_reentrant") is not False
        if is_reentrant and any(vars(module).get("is_kv_shared_layer") for module in layer.modules()):
            raise ValueError(
                "This model's layers share keys and values, and reentrant checkpointing would lose a part of their "
                "gradient. Pass use_reentrant=False in gradient_checkpointing_kwargs."
            )


def is_encoder(config: PreTrainedConfig) -> bool:
    """Whether `config` is an encoder's, although transformers might build a language model from it."""
    has_decoder = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not has_decoder


def check_has_decoder(config: PreTrainedConfig) -> None:
    """Raise if `config` is an encoder's."""
    if is_encoder(config):
        name = config.name_or_path or config.model_type
        raise ValueError(
            f"{name} is an encoder, so it would see the tokens that it has to predict. Use a causal or an "
            "encoder-decoder language model."
        )


def virtual_tokens(model: nn.Module) -> int:
    """How many positions prompt or prefix tuning takes up in front of each row."""
    return getattr(model.active_peft_config, "num_virtual_tokens", 0) if is_peft_model(model) else 0


def embedding_rows(model: nn.Module) -> int | None:
    """How many token ids the model can embed. Unlike the weight's shape, this survives sharding."""
    config = text_config(model)
    if config is None or not getattr(config, "vocab_size", None):
        return None
    try:
        return getattr(unwrap_head(model).get_input_embeddings(), "num_embeddings", config.vocab_size)
    except NotImplementedError:
        return config.vocab_size


def token_tables(model: Model) -> list[nn.Module]:
    """The layers that have a row for each token. Gemma 4 has such a table for its layers too."""
    rows, ends = embedding_rows(model), (model.get_input_embeddings(), model.get_output_embeddings())
    others = (each for each in model.modules() if isinstance(each, nn.Embedding) and each.num_embeddings == rows)
    inside_ends = {module for end in ends if end is not None for module in end.modules()}
    return [*(end for end in ends if end is not None), *(each for each in others if each not in inside_ends)]


def vocabulary_size(model: nn.Module) -> int:
    """How many logits the model gives, or for a backbone how many tokens it embeds."""
    return getattr(unwrap_peft(model).get_output_embeddings(), "out_features", None) or embedding_rows(model) or 0


def decoder_start(model: nn.Module) -> int:
    """The token that an encoder-decoder's decoder starts from."""
    model = unwrap_peft(model)
    configs = (model.config, getattr(model, "generation_config", None))
    ids = (getattr(config, name, None) for name in ("decoder_start_token_id", "pad_token_id") for config in configs)
    if (start := next((id_ for id_ in ids if id_ is not None), None)) is None:
        raise ValueError("The config has no decoder_start_token_id. Set it, or pass decoder_input_ids.")
    return start


def id_list(ids: int | list[int] | Tensor | None) -> list[int]:
    """A config's `eos_token_id` or the like, in any of its forms."""
    return [] if ids is None else torch.as_tensor(ids).flatten().tolist()


def check_token_ids(model: nn.Module, token_ids: Tensor) -> None:
    """Raise unless the model has an embedding for each of `token_ids`, which may have any shape."""
    rows = embedding_rows(model)
    if rows is not None and len(unknown := token_ids[(token_ids < 0) | (token_ids >= rows)]):
        raise ValueError(
            f"The batch holds token id {int(unknown[0])}, but the model has only {rows} embeddings. Use the model's "
            "own tokenizer, or call model.resize_token_embeddings(len(tokenizer)) after adding tokens."
        )


def with_valid_ids(model: Model, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A copy of a batch that the model can run, or an error that says why it cannot."""
    inputs, rows = dict(inputs), embedding_rows(model)
    if rows is None or not is_language_model(model):
        return inputs
    # An encoder-decoder's halves may have different vocabularies.
    if (labels := inputs.get("labels")) is not None and not is_encoder_decoder(model):
        labels = on_host(labels)
        check_token_ids(model, labels[labels != IGNORE_INDEX])
    if (input_ids := inputs.get("input_ids")) is not None:
        mask = token_mask(inputs)
        check_token_ids(model, on_host(input_ids)[on_host(mask)])
        # A pad token that was added without resizing the embeddings is never attended to.
        inputs["input_ids"] = via_host(lambda ids, mask: ids.masked_fill(~mask & (ids >= rows), 0), input_ids, mask)
    return inputs


def context_length(model: nn.Module, tokenizer: PreTrainedTokenizerBase | None = None) -> int | None:
    """The longest row that the model was built for, or None if neither it nor its tokenizer says."""
    config = text_config(model)
    positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not positions or positions < 0:
        positions = getattr(tokenizer, "model_max_length", _NO_LIMIT)
        return positions if positions < _NO_LIMIT else None
    return positions - first_position(model)


def first_position(model: nn.Module) -> int:
    """The position of a row's first token: after any virtual tokens, and in RoBERTa after the padding index."""
    backbone = getattr(unwrap_peft(model), "base_model", None)
    table = getattr(getattr(backbone, "embeddings", None), "position_embeddings", None)
    reserved = table.padding_idx + 1 if isinstance(table, nn.Embedding) and table.padding_idx is not None else 0
    return reserved + virtual_tokens(model)


def final_width(config: PreTrainedConfig) -> int:
    """The width of the decoder's last hidden state. OPT-350m projects them to less than its layers have."""
    config = config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else config
    if not (width := getattr(config, "word_embed_proj_dim", None) or getattr(config, "hidden_size", None)):
        raise ValueError(f"{type(config).__name__} has no hidden_size, which is needed to build a head on the model.")
    return width


def forward_parameters(model: nn.Module) -> set[str]:
    """The names of the arguments that the model's `forward` declares."""
    return set(inspect.signature(unwrap_peft(model).forward).parameters)


def row_limits(model: nn.Module, tokenizer: PreTrainedTokenizerBase | None, max_length: int | None) -> Limits:
    """The model's limits, with its context as `max_length` unless that is given. Rotary positions have no end."""
    positions = None if getattr(text_config(model), "rope_parameters", None) else context_length(model)
    return Limits(max_length or context_length(model, tokenizer), positions, embedding_rows(model))


def head_names(model: nn.Module) -> list[str]:
    """The names of the modules with parameters that a task class adds to its backbone."""
    model = unwrap_peft(model)
    children = () if model.base_model is model else model.named_children()
    return [name for name, child in children if child is not model.base_model and any(True for _ in child.parameters())]


def has_matrices(module: nn.Module) -> bool:
    """Whether it holds more than a norm's or a bias's weights, also if those are sharded."""
    return any(len(getattr(weight, "ds_shape", weight.shape)) > 1 for weight in module.parameters())


def shares_weights(first: nn.Module, second: nn.Module) -> bool:
    """Whether any parameter belongs to both."""
    return not {*map(id, first.parameters())}.isdisjoint(map(id, second.parameters()))


def rescales_positions(model: nn.Module) -> bool:
    """Whether its rotary embeddings change with the length of a pass, so that later tokens affect earlier ones."""
    kinds = (str(vars(module).get("rope_type")) for module in model.modules())
    return any("dynamic" in kind or "longrope" in kind for kind in kinds)


def sample_batch(model: nn.Module, device: torch.device) -> tuple[Tensor, Tensor]:
    """Right-padded `input_ids` and `attention_mask` [4, 12] of unequal rows, three of which share a prefix."""
    rows, pad_id = embedding_rows(model) or 0, getattr(text_config(model), "pad_token_id", None)
    # Special tokens lie at the two ends of a vocabulary.
    ordinary = torch.tensor([token for token in range(rows // 4, rows - rows // 4)[:256] if token != pad_id])
    input_ids = ordinary[torch.randint(len(ordinary), (4, 12), generator=torch.Generator().manual_seed(0))]
    input_ids[2, :7], input_ids[3, :2] = input_ids[0, :7], input_ids[0, :2]
    attention_mask = torch.arange(12) < torch.tensor([[12], [6], [10], [9]])
    if pad_id is not None and 0 <= pad_id < rows:
        input_ids[~attention_mask] = pad_id
    return input_ids.to(device), attention_mask.long().to(device)
