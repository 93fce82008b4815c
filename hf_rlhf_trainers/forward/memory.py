"""Getting by with a device's memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

_LEAST_OFFLOADED_BYTES = 2**20
_ADVICE = "\n\nTo use less memory, try these in order:"


def offloading_activations() -> AbstractContextManager[None]:
    """Keep on the host what the passes inside save for backward. torch's `save_on_cpu` would copy the weights too."""
    copies = WeakIdKeyDictionary()  # Several layers may save one input.

    def offload(tensor: Tensor) -> tuple[Tensor, torch.device]:
        if isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            return tensor, tensor.device  # The very tensor, since ZeRO-3 and FSDP fill it again for backward.
        is_large = tensor.device.type != "cpu" and tensor.nbytes >= _LEAST_OFFLOADED_BYTES
        # A part of a larger tensor would free nothing.
        if not is_large or tensor.is_sparse or tensor.nbytes != tensor.untyped_storage().nbytes():
            return tensor.detach(), tensor.device
        if copies.get(tensor, (None, None))[1] != tensor._version:
            host = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
            copies[tensor] = host.copy_(tensor.detach(), non_blocking=tensor.is_cuda), tensor._version
        return copies[tensor][0], tensor.device

    def fetch(saved: tuple[Tensor, torch.device]) -> Tensor:
        return saved[0].to(saved[1], non_blocking=saved[1].type == "cuda")

    return torch.autograd.graph.saved_tensors_hooks(offload, fetch)


@contextmanager
def advising_on_memory(remedies: Callable[[], Sequence[str]]) -> Iterator[None]:
    """Add the `remedies` to an error that says that memory has run out. `auto_find_batch_size` still knows it."""
    try:
        yield
    except RuntimeError as error:
        is_out = isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)
        if is_out and _ADVICE not in str(error):
            lines = (f"\n{number}. {remedy}" for number, remedy in enumerate(remedies(), 1))
            error.args = (f"{error}{_ADVICE}{''.join(lines)}",)
        raise
