"""The host's copy of a batch's tensors.

Reading a number from an accelerator makes the host wait until all queued work is done, and so do a boolean index and
a plain copy to it. So a tensor that is sent there keeps its original, and layouts and checks are worked out on that.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_ORIGINALS = WeakIdKeyDictionary()  # A tensor on a device: its copy on the host, and the versions of both.


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """The `tensor` on that device. From the host it goes without a wait, and `on_host` then gives it back."""
    if tensor.device.type != "cpu" or device.type == "cpu":
        return tensor.to(device)
    source = tensor.contiguous().pin_memory() if device.type == "cuda" else tensor
    moved = source.to(device, non_blocking=device.type != "mps")  # There it would read the source later.
    _remember(moved, tensor)
    return moved


def on_host(tensor: Tensor) -> Tensor:
    """The values of `tensor`, to be read only. The host waits only if it has no copy, or either has changed since."""
    if (original := _original(tensor)) is None:
        _remember(tensor, original := tensor.cpu())
    return original


def fetch(values: Iterable[object]) -> None:
    """Give the host, in one wait, its copy of each list or table of whole numbers among `values`."""
    whole = (each for each in values if isinstance(each, Tensor) and each.dim() and not each.is_floating_point())
    if lacking := [each for each in whole if _original(each) is None]:
        joined = torch.cat([each.flatten().long().to(lacking[0].device) for each in lacking]).cpu()
        for tensor, part in zip(lacking, joined.split([each.numel() for each in lacking]), strict=True):
            _remember(tensor, part.view(tensor.shape).to(tensor.dtype))


def via_host(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`function(*tensors)`, computed on the host and sent to the first one's device."""
    return to_device(function(*map(on_host, tensors)), tensors[0].device)


def select(values: Tensor, mask: Tensor) -> Tensor:
    """`values[mask]`, without a wait."""
    return values.flatten(0, mask.dim() - 1).index_select(0, _places(mask, values.device))


def spread(values: Tensor, mask: Tensor, fill: float = 0) -> Tensor:
    """`values` [..., n] in the n true places of `mask`, giving [..., *mask.shape], without a wait."""
    filled = values.new_full((*values.shape[:-1], mask.numel()), fill)
    return filled.index_copy(-1, _places(mask, values.device), values).unflatten(-1, mask.shape)


def _places(mask: Tensor, device: torch.device) -> Tensor:
    return to_device(on_host(mask).flatten().nonzero()[:, 0], device)


def _original(tensor: Tensor) -> Tensor | None:
    if tensor.device.type == "cpu":
        return tensor
    original, versions = _ORIGINALS.get(tensor, (None, None))
    return original if original is not None and versions == (tensor._version, original._version) else None


def _remember(tensor: Tensor, original: Tensor) -> None:
    if not tensor.is_inference() and not original.is_inference():  # Those keep no count of their changes.
        _ORIGINALS[tensor] = (original, (tensor._version, original._version))
