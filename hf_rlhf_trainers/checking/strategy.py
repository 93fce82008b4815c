"""The strategy that a model will take, found without its weights.

The trainers' own test runs on a stand-in: the model's architecture at its real widths, with random weights, and
without the layers that only repeat earlier ones. So a large model needs no download, and little memory or time.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from peft import PeftConfig
from torch import nn
from transformers import PreTrainedModel

from ..checkpoints.folder import SavedFolder
from ..data.errors import printable
from ..distributed.sharding import without_weights
from ..forward.hooks import restoring_layers
from ..forward.paths import ComputePath
from ..forward.probe import adapter_fallback_reason
from ..forward.readouts.base import Readout
from ..forward.readouts.language import LogProbs
from ..forward.readouts.model_loss import CrossEntropy
from ..forward.readouts.scalar import score_readout
from ..forward.runner import ModelRunner
from ..introspection import Model, is_encoder_decoder, sample_batch
from ..models.heads.reward_critic import RewardModel
from ..models.loading import build_reward_model
from ..models.options import Loading
from ..models.pretrained import backbone_class, build_model, has_classifier, language_model_class, read_config
from ..models.tokenizers import load_tokenizer

_CPU = torch.device("cpu")
_MAX_POOL = 2**28  # Elements. Only the tables of a large vocabulary have more.
_OFFSETS, _ALIGNMENT = 1024, 16


def strategy_report(task: str, name: str) -> str:
    """What `hf-rlhf check` prints about the model."""
    try:
        path = expected_path(task, name)
    except Exception as error:  # The data's report stands, whatever is wrong with the model.
        lines = {"strategy": f"unknown, because the model could not be tested: {' '.join(str(error).split())}"}
    else:
        assumed = "this architecture with random weights, in float32 on a CPU. Training tests the real model."
        lines = {"strategy": path.strategy.value, "training will log": path.notice, "tested on": assumed}
    return "\n".join(map(printable, [name, *(f"  {label:24}{text}" for label, text in lines.items() if text)]))


def expected_path(task: str, name: str) -> ComputePath:
    """The path that the model called `name` takes in that command, in float32 on a CPU and with default options."""
    config = read_config(saved := SavedFolder(name), Loading())
    readout: Readout[Any]
    if task not in ("reward", "score"):
        model: Model = _stand_in(partial(build_model, language_model_class(config), config))
        readout = CrossEntropy() if task in ("sft", "predict") else LogProbs()
    else:
        if has_classifier(config):
            model = _stand_in(partial(build_reward_model, config))
        else:
            model = RewardModel.from_backbone(_stand_in(partial(build_model, backbone_class(config), config)))
        readout = score_readout(model, load_tokenizer(name))
    reason = adapter_fallback_reason(PeftConfig.from_pretrained(name)) if saved.adapter_config else None
    return ModelRunner(model, readout).test_model(_CPU, reason)


def _stand_in(build: Callable[..., Any]) -> PreTrainedModel:
    with suppress(Exception):  # A model that counts on having all its layers can fail in any way.
        return _running(build, drops_repeats=True)
    return _running(build, drops_repeats=False)


def _running(build: Callable[..., Any], drops_repeats: bool) -> PreTrainedModel:
    with without_weights():
        model = build(dtype=torch.float32).eval()
    if drops_repeats:
        _drop_repeated_layers(model)
    _fill_buffers(model)
    _fill_weights(model)

    # The test would take a broken stand-in for a model that cannot be packed.
    input_ids = sample_batch(model, _CPU)[0][:1, :3]
    decoder = {"decoder_input_ids": input_ids} if is_encoder_decoder(model) else {}
    with torch.no_grad(), restoring_layers(model):
        if not model.base_model(input_ids=input_ids, use_cache=False, **decoder)[0].isfinite().all():
            raise ValueError("its outputs are not finite with random weights")
    return model


def _drop_repeated_layers(model: PreTrainedModel) -> None:
    """End each stack at the last layer that differs from all before it, in its modules or its entries in the config."""
    config = model.config.get_text_config()
    depth = getattr(config, "num_hidden_layers", 0)
    per_layer = [each for each in config.to_dict().values() if isinstance(each, list | tuple) and len(each) == depth]
    per_layer = [each for each in per_layer if list(each) != list(range(depth))]  # That one only numbers the layers.
    for stack in [each for each in model.modules() if isinstance(each, nn.ModuleList) and len(each) == depth > 2]:
        kinds = [(str(layer), *(str(each[index]) for each in per_layer)) for index, layer in enumerate(stack)]
        del stack[max(1, *map(kinds.index, kinds)) + 1 :]


def _fill_buffers(model: PreTrainedModel) -> None:
    """As `from_pretrained` does. The parameters are still on the meta device, so they cost nothing here."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device=_CPU))
    model.initialize_weights()


def _fill_weights(model: nn.Module) -> None:
    """Make each matrix a view of one pool of random numbers. Fused experts all get the same matrix."""
    size = min(max(math.prod(weight.shape[-2:]) for weight in model.parameters()), _MAX_POOL)
    noise = 0.02 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))
    pool = noise.repeat((size + _OFFSETS * _ALIGNMENT) // len(noise) + 1)
    for index, (name, weight) in enumerate(list(model.named_parameters(remove_duplicate=False))):
        offset = index % _OFFSETS * _ALIGNMENT
        if not weight.is_floating_point():
            values = torch.zeros_like(weight, device=_CPU)
        elif weight.dim() < 2:
            values = pool[offset:][: weight.numel()].view(weight.shape) + name.endswith("weight")  # A norm's is near 1.
        else:
            rows, columns = weight.shape[-2:]
            row_stride = columns if rows * columns <= size else (size - columns) // rows  # Then rows overlap.
            values = pool.as_strided((rows, columns), (row_stride, 1), offset).expand(weight.shape)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, nn.Parameter(values, requires_grad=False))
