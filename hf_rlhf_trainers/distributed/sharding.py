"""Weights that ZeRO-3 or FSDP2 has divided among processes.

Every function takes ordinary weights too. Given sharded ones, all processes must call it, in the same order.
"""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.integrations import deepspeed as integration

from ..errors import require
from ..module_tree import all_modules

_FRUGAL_FSDP = "FSDP_CPU_RAM_EFFICIENT_LOADING"  # Leaves all but the first process without weights.
_Module = TypeVar("_Module", bound=nn.Module)


def is_sharded(tensor: Tensor) -> bool:
    """Whether this process holds only a part of the tensor."""
    return _is_zero3(tensor) or isinstance(tensor, DTensor)


def has_shards(model: nn.Module) -> bool:
    """Whether running the model takes weights from other processes."""
    if not torch.distributed.is_initialized():
        return False
    weights = (each for module in all_modules(model) for each in module._parameters.values() if each is not None)
    return isinstance(model, FSDPModule) or any(map(is_sharded, weights))


def meta_state_dict(model: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """The model's state as meta tensors of the full shapes. It involves no other process."""
    return {
        name: torch.empty(getattr(value, "ds_shape", value.shape), device="meta")
        for name, value in model.state_dict(prefix=prefix, keep_vars=True).items()
        if isinstance(value, Tensor)
    }


def local_part(tensor: Tensor) -> Tensor:
    """As much of the tensor as this process holds, without a gradient."""
    if _is_zero3(tensor):
        return cast(Any, tensor).ds_tensor.detach()
    return cast(DTensor, tensor.detach()).to_local() if isinstance(tensor, DTensor) else tensor.detach()


def full_tensor(tensor: Tensor) -> Tensor:
    """A copy of all of the tensor, on the CPU."""
    with gathered([tensor]):
        return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().to("cpu", copy=True)


def full_state_dict(
    model: nn.Module, wanted: Callable[[str, Tensor], bool] = lambda _name, _tensor: True, keep: bool = True
) -> dict[str, Tensor]:
    """The `wanted` part of the model's state. One tensor is gathered at a time, and only to `keep` takes memory."""
    state, copies = {}, {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not wanted(name, tensor):
            continue
        if id(tensor) not in copies:  # Tied weights stay one tensor, which is how saving tells them.
            full = full_tensor(tensor) if is_sharded(tensor) else tensor.detach()
            copies[id(tensor)] = full if keep else full.new_empty(0)
        state[name] = copies[id(tensor)]
    return state if keep else {}


def load_state(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Load whole `tensors`, which may be any part of the model's state."""
    with accepting_whole_tensors(model):
        model.load_state_dict(tensors, strict=False)


def blend(target: nn.Module, source: nn.Module, share: float) -> None:
    """Move each of `target`'s weights that `share` of the way to the same one in `source`."""
    for own, other in zip(target.parameters(), source.parameters(), strict=True):
        if other.requires_grad:
            old, new = (full_tensor(each) if is_sharded(each) else each.detach() for each in (own, other))
            _assign(own, old.lerp(new.to(old), share))


@contextmanager
def accepting_whole_tensors(model: nn.Module) -> Iterator[None]:
    """Have `load_state_dict` take this process's part out of each tensor that is meant for a sharded weight."""

    def load_shards(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        for name, weight in module.named_parameters(recurse=False):
            if is_sharded(weight) and prefix + name in state and not isinstance(state[prefix + name], DTensor):
                _assign(weight, state[prefix + name])
                state[prefix + name] = weight.detach()  # What remains to be done is then nothing.

    with ExitStack() as stack:
        for module in model.modules() if has_shards(model) else ():
            stack.enter_context(module.register_load_state_dict_pre_hook(load_shards))
        yield


def gathered(weights: Iterable[Tensor], to_change: bool = False) -> AbstractContextManager[None]:
    """Make ZeRO-3's weights whole for a while. With `to_change`, the first process's changes are kept."""
    if not (sharded := list(filter(_is_zero3, weights))):
        return nullcontext()
    return require("deepspeed", "ZeRO-3").zero.GatheredParameters(sharded, modifier_rank=0 if to_change else None)


def agree_on_new_weights(model: nn.Module) -> None:
    """Give a ZeRO-3 model's unsharded weights the first process's values.

    DeepSpeed does that for any other model. Here it would join a slice of each process's own random draw.
    """
    weights = list(model.parameters())
    device = next((weight.device for weight in weights if _is_zero3(weight)), None)
    for weight in weights if device is not None else ():
        if not _is_zero3(weight):
            weight.data = weight.data.to(device)
            torch.distributed.broadcast(weight.data, src=0)


@contextmanager
def loading_with(deepspeed_config: Mapping[str, object] | str | os.PathLike[str] | None) -> Iterator[None]:
    """Have transformers build models under this DeepSpeed config, or under none, and then under the earlier one."""
    earlier = integration._hf_deepspeed_config_weak_ref  # There is a public way to set it, but none to read it.
    try:
        integration.unset_hf_deepspeed_config()
        if deepspeed_config is not None:
            require("deepspeed", "A DeepSpeed config")
            source = dict(deepspeed_config) if isinstance(deepspeed_config, Mapping) else os.fspath(deepspeed_config)
            _alive_until_the_end = integration.HfDeepSpeedConfig(source)
        yield
    finally:
        integration._hf_deepspeed_config_weak_ref = earlier


@contextmanager
def loading_whole() -> Iterator[None]:
    """Have transformers load all of a model in this process, whatever distributed backend is set up."""
    frugal = os.environ.pop(_FRUGAL_FSDP, None)
    try:
        with loading_with(None):
            yield
    finally:
        os.environ.update({} if frugal is None else {_FRUGAL_FSDP: frugal})


def copy_of(module: _Module, shared: Mapping[int, object] | None = None) -> _Module:
    """A deep copy, but for the objects in `shared`, by their ids. ZeRO-3's weights are copied one at a time."""
    copies = dict(shared or {})
    for weight in filter(_is_zero3, module.parameters()):
        with gathered([weight]):
            duplicate = copies[id(weight)] = nn.Parameter(weight.detach().clone(), weight.requires_grad)
        cast(Any, weight).convert_to_zero_parameters(param_list=[duplicate])
    return copy.deepcopy(module, copies)


@contextmanager
def without_weights() -> Iterator[None]:
    """Build models on the meta device, and in this process alone: ZeRO-3 would wait for the others."""
    with loading_with(None), torch.device("meta"):
        yield


def _assign(weight: Tensor, value: Tensor) -> None:
    if isinstance(weight, DTensor):
        value = distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)
    with gathered([weight], to_change=True), torch.no_grad():
        weight.copy_(value)


def _is_zero3(tensor: Tensor) -> bool:
    return hasattr(tensor, "ds_id")
