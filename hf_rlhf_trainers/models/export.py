"""Any checkpoint as a plain model that the stock class opens, with every difference said."""

import os
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import CONFIG_NAME

from ..checkpoints.atomic import replacing
from ..checkpoints.folder import SavedFolder
from ..checkpoints.formats import VALUE_HEAD, find_head, find_ilql_heads
from ..checkpoints.names import HEAD_NAME
from ..distributed.sharding import without_weights
from ..forward.modes import evaluating
from ..forward.pad_token import separate_pad_token
from ..introspection import Model, is_encoder_decoder, is_peft_model, sample_batch, unwrap_head, unwrap_peft
from .attributes import Attributes
from .heads.base import ModelWithHead
from .heads.reward_critic import RewardModel
from .loading import load_language_model, load_reward_model
from .normalization import Normalization
from .options import Loading
from .precision import HALF
from .pretrained import base_of, has_classifier, has_score_layer, read_config
from .processor_files import write_processor
from .quantization import dequantizing
from .saving import describe
from .tokenizers import load_processor_files, load_tokenizer

TASKS = ("reward", "language")
_FP32_TOLERANCE, _HALF_TOLERANCE = 5e-3, 0.25


@dataclass
class Export:
    """What was written.

    Attributes:
        model_class: The name of the stock class.
        differences: Each way in which that class, on its own, differs from the model that was trained.
    """

    model_class: str = ""
    differences: list[str] = field(default_factory=list)


def export_model(name: str, output_dir: str | os.PathLike[str], task: str | None = None, **options: Any) -> Export:
    """Merge any adapter into its unquantised base on the CPU, and write a classifier or a language model.

    Args:
        name: A saved folder or a Hub name.
        output_dir: A new or empty folder.
        task: One of `TASKS`. By default what the model was trained for.
        **options: `dtype`, `base_model` and `trust_remote_code`.
    """
    if task not in (None, *TASKS):
        raise ValueError(f"task must be one of {TASKS}; got {task!r}.")
    if Path(output_dir).exists() and any(not file.name.startswith("_") for file in Path(output_dir).iterdir()):
        raise ValueError(f"{output_dir} is not empty. Choose a new folder.")
    options |= {"load_in_4bit": False}
    saved, export = SavedFolder(name), Export()
    _check_mergeable(saved, loading := Loading.parse(options))
    tokenizer = load_tokenizer(name, **options)
    model: Model
    if (task or trained_task(saved)) != "reward":
        model, expected = _as_language_model(name, options, export)
    elif has_classifier(read_config(saved, loading)):
        model, expected = _as_classifier(name, options, tokenizer, export)
    else:
        model, expected = _as_reward_model(name, options, export)

    if saved.metadata.quantization is not None:
        bits = 4 if saved.metadata.quantization.get("load_in_4bit") else 8
        export.differences.append(
            f"The adapter was trained on a {bits}-bit base and is merged into the unquantised one, so outputs differ "
            "by the quantisation error."
        )
    if tokenizer is None:
        export.differences.append(f"{name} has no tokenizer, so none was written.")
    with replacing(output_dir) as staging:
        describe(model, saved.metadata.max_length).save(staging)
        model.save_pretrained(staging)
        write_processor(load_processor_files(model, tokenizer, saved), staging)
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)
        model_class, dtype, export.model_class = type(model), model.dtype, type(model).__name__
        del model  # The check reads the files back, and two copies may not fit.
        error = _relative_error(_sample_outputs(model_class.from_pretrained(staging, dtype=dtype)), expected)
        if not error <= (_HALF_TOLERANCE if dtype in HALF else _FP32_TOLERANCE):
            hint = " Try --dtype float32." if dtype in HALF else ""
            raise ValueError(f"The merged model's outputs differ from the trained one's by {error:.1%}.{hint}")
    if dtype in HALF and error > 0:
        export.differences.append(
            f"Rounding to {str(dtype).removeprefix('torch.')} changes outputs by {error:.2%} on a sample. "
            "--dtype float32 avoids that."
        )
    return export


def _check_mergeable(saved: SavedFolder, loading: Loading) -> None:
    if saved.adapter_config.get("num_virtual_tokens"):
        raise ValueError(
            f"{saved} is a prompt-learning adapter, which cannot be merged into the weights. Open it with peft instead."
        )
    is_unpacked = (base := base_of(saved, loading)) is not None and dequantizing(base, loading)
    if getattr(read_config(saved, loading), "quantization_config", None) and not is_unpacked:
        raise ValueError(f"The weights under {saved} are stored quantised. Pass the unquantised model as base_model.")


def trained_task(saved: SavedFolder, default: str | None = None) -> str:
    """Which of `TASKS` a saved model is for. If it does not say, that is `default`, or an error."""
    head, settings = find_head(saved), saved.metadata.head
    if head is not None and head.name == VALUE_HEAD:
        if settings is not None:
            return "reward" if settings.gives_rewards else "language"
        if default is None:  # LLaMA-Factory's reward models look like TRL's policies.
            raise ValueError(
                f"{saved} has a value head, and could be either a reward model or a policy. Pass --task reward or "
                "--task language."
            )
        return default
    classes = saved.json(CONFIG_NAME).get("architectures") or ()
    is_classifier = any(name.endswith("ForSequenceClassification") for name in classes)
    return "reward" if head or is_classifier or saved.adapter_config.get("task_type") == "SEQ_CLS" else "language"


def _as_language_model(name: str, options: dict[str, Any], export: Export) -> tuple[PreTrainedModel, Tensor]:
    """The plain model, and what it should give on the sample."""
    if (head := find_head(SavedFolder(name))) is not None and head.name != VALUE_HEAD:
        raise ValueError(
            f"{name} is a reward model, so it has no trained language-model head and cannot be exported as a language "
            "model."
        )
    model = load_language_model(name, **options)
    if isinstance(model, ModelWithHead):
        has_q_heads = find_ilql_heads(SavedFolder(name)) is not None
        export.differences.append(
            "The ILQL heads are left out, so the exported model generates as with beta=0, without their steering."
            if has_q_heads
            else "The value head and the reference are left out. The logits do not depend on them."
        )
    expected = _sample_outputs(model)
    return _merged(unwrap_head(model)), expected


def _as_classifier(
    name: str, options: dict[str, Any], tokenizer: PreTrainedTokenizerBase | None, export: Export
) -> tuple[PreTrainedModel, Tensor]:
    """The stock classifier, and what it should give on the sample."""
    head = find_head(SavedFolder(name))
    if head is None or head.is_stock:
        model, bias = load_reward_model(name, for_training=False, **options), 0.0
        separate_pad_token(model, tokenizer, ())
        expected = _sample_outputs(model)
        classifier = _merged(model)
    else:
        model = RewardModel.from_pretrained(name, **options)
        layer = _score_layer(model)
        bias = 0.0 if layer.bias is None else layer.bias.item()
        separate_pad_token(model, tokenizer, ())
        with evaluating(model):
            input_ids, mask = _sample(model)
            expected = model(input_ids, mask, values_only=True)["value"][:, -1:] - bias
        classifier = _classifier(_merged(model.pretrained_model), layer.weight)

    normalization, attributes = Normalization.of(classifier.config), Attributes.of(classifier.config)
    if attributes is not None:
        export.differences.append(
            f"The transformers class outputs the ratings {', '.join(attributes.names)}. The reward is their sum, "
            "weighted by the attribute_weights in config.json. RewardScorer computes it for you."
        )
    if normalization.normalize_reward or bias:
        applied = normalization if normalization.normalize_reward else Normalization(True)
        # Folded into the mean, the bias is not lost on `RewardScorer`.
        folded = replace(applied, mean=applied.mean - bias, std=applied.divisor)
        folded.store(classifier.config)
        causes = compress(("head's bias", "normalisation"), (bias, applied is normalization))
        export.differences.append(
            f"The transformers class cannot hold the {' or the '.join(causes)}. The trained score is "
            f"({'logit' if attributes is None else 'sum'} - mean) / std, with mean = {folded.mean:.9g} and std = "
            f"{folded.std:.9g}; rankings are the same. Both numbers are in config.json, and RewardScorer applies them."
        )
    return classifier, expected


def _as_reward_model(name: str, options: dict[str, Any], export: Export) -> tuple[RewardModel, Tensor]:
    """A `RewardModel` without an adapter, and what it should give on the sample."""
    model = RewardModel.from_pretrained(name, **options)
    expected, model.pretrained_model = _sample_outputs(model), _merged(model.pretrained_model)
    export.differences.append(
        f"transformers has no {model.config.model_type} classifier, so the head stays beside the backbone, in "
        f"{HEAD_NAME}. Score with RewardScorer."
    )
    return model, expected


def _score_layer(model: RewardModel) -> nn.Linear:
    if not isinstance(model.head, nn.Linear):
        raise ValueError(
            "The head is an MLP, so it does not fit the transformers classifier, which has a single linear layer. "
            "Score with RewardScorer."
        )
    if not has_score_layer(model.config):
        raise ValueError(
            f"transformers has no {model.config.model_type} classifier that is one linear layer at the last token, as "
            "this model's head is. Score with RewardScorer."
        )
    return model.head


def _classifier(backbone: PreTrainedModel, weight: Tensor) -> PreTrainedModel:
    vars(backbone.config).pop("value_head_prefix", None)
    with without_weights():
        classifier = AutoModelForSequenceClassification.from_config(backbone.config, dtype=backbone.dtype)
    setattr(classifier, classifier.base_model_prefix, backbone)
    classifier.score.weight = nn.Parameter(weight.detach().to(backbone.dtype))
    return classifier


def _merged(model: Model) -> PreTrainedModel:
    base = unwrap_peft(model)
    if not is_peft_model(model):
        return base
    dtype = getattr(torch, str(describe(model, None).dtype))
    _untie_adapted_embeddings(base)
    try:
        merged = model.merge_and_unload(safe_merge=True)
    except (AttributeError, NotImplementedError) as error:
        raise ValueError(f"peft cannot merge this kind of adapter ({error}).") from error
    for parameter in merged.parameters():
        parameter.data = parameter.data.to(dtype) if parameter.requires_grad else parameter.data
    embedding, projection = merged.get_input_embeddings(), merged.get_output_embeddings()
    if projection is not None and merged.config.tie_word_embeddings and embedding.weight is not projection.weight:
        if torch.equal(embedding.weight, projection.weight):
            projection.weight = embedding.weight
        else:
            merged.config.tie_word_embeddings = False
    return merged


def _untie_adapted_embeddings(model: PreTrainedModel) -> None:
    """Merged into a weight that both ends share, one end's update would change the other too."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    if ends[1] is None or not any(hasattr(end, "lora_A") for end in ends):
        return
    embedding, projection = (getattr(end, "base_layer", end) for end in ends)
    if embedding.weight is projection.weight:
        projection.weight = nn.Parameter(projection.get_parameter("weight").detach().clone(), requires_grad=False)


def _sample(model: Model) -> tuple[Tensor, Tensor]:
    """Rows without padding, which every class reads alike."""
    input_ids, mask = (tensor[:, :6] for tensor in sample_batch(model, torch.device("cpu")))
    if is_encoder_decoder(model) and isinstance(model.config.eos_token_id, int):
        input_ids[:, -1] = model.config.eos_token_id
    return input_ids, mask


def _sample_outputs(model: Model) -> Tensor:
    input_ids, mask = _sample(model)
    decoder = {"decoder_input_ids": input_ids} if is_encoder_decoder(model) else {}
    with evaluating(model):
        output = model(input_ids=input_ids, attention_mask=mask, **decoder)
    return output[:, None] if isinstance(model, RewardModel) else output.logits.float()


def _relative_error(found: Tensor, expected: Tensor) -> float:
    if expected.shape[-1] > 1:  # Logits may share a large offset, which means nothing and would hide a difference.
        found, expected = (logits - logits.mean(-1, keepdim=True) for logits in (found, expected))
    return float((found - expected).norm() / expected.norm().clamp(min=1e-12))
