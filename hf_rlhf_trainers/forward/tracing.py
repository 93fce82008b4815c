"""What a module does along its tokens, which no numbers from a short sample could show.

A layer may act only from position 8,192 on, or reach only 4,096 tokens back. On a sample its results are then right,
but it has still counted the tokens, or tried to shift them. The sample's number of tokens is a prime that no other
dimension has, so such operations can be told from all others.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

MIXES, COUNTS = "mixes tokens outside attention", "counts positions by itself"

_RESIZING = {"slice", "narrow", "cat", "constant_pad_nd", "unfold", "split", "split_with_sizes"}
_INDEXING = ("index", "gather", "scatter")


class TokenTracer(TorchDispatchMode):
    """Calls `report` with the `owner` of each operation that depends on where among `count` tokens a token lies.

    Args:
        count: The number of tokens. One of them must be NaN, which tells their values from a table's.
        report: Gets the owner, and a phrase for what it did.
        allows_mixing: Whether only counting the tokens is reported.

    Attributes:
        owner: Whoever is computing now. Nothing is reported of None.
    """

    def __init__(self, count: int, report: Callable[[Any, str], object], allows_mixing: bool = False) -> None:
        super().__init__()
        self._count, self._report, self._allows_mixing = count, report, allows_mixing
        self._counters = WeakIdKeyDictionary()  # Tensors of whole numbers from an `arange`, and whose that was.
        self.owner: object = None

    @contextmanager
    def owned_by(self, owner: object) -> Iterator[None]:
        """Set the `owner` for a while."""
        earlier, self.owner = self.owner, owner
        try:
            yield
        finally:
            self.owner = earlier

    def __torch_dispatch__(self, operation: Any, types: object, args: Sequence[object] = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        inputs, outputs = map(_plain_tensors, (args, result)) if self.owner is not None else ([], [])
        if outputs:
            self._follow_counting(operation.overloadpacket.__name__, inputs, outputs[0])
            if inputs and not self._allows_mixing and self._shifts(operation.overloadpacket.__name__, inputs, outputs):
                self._report(self.owner, MIXES)
        return result

    def _follow_counting(self, name: str, inputs: list[Tensor], output: Tensor) -> None:
        owners = [self._counters[each] for each in inputs if each in self._counters]
        owners += [self.owner] if name == "arange" and len(output) == self._count else []
        # A mixture of experts numbers its tokens only in order to sort them.
        if not owners or (name.startswith(_INDEXING) and any(map(_holds_tokens, inputs))):
            return
        if output.is_floating_point() or output.is_complex():
            self._report(owners[0], COUNTS)
        elif not name.startswith(_INDEXING):
            self._counters[output] = owners[0]

    def _shifts(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
        if not outputs[0].is_floating_point() or (name not in _RESIZING and name != "convolution"):
            return False
        before, after = ([each.shape.count(self._count) for each in tensors] for tensors in (inputs, outputs))
        if name == "convolution":
            return before[0] > 0
        if max(before) == after[0]:
            return False
        # Without a dimension for rows, only a slice of a table counts: a mixture of experts cuts up its sorted tokens.
        return outputs[0].dim() >= 3 or (name == "slice" and after[0] > 0 and not _holds_tokens(inputs[0]))


class CapacityTracer(TorchDispatchMode):
    """Sets `found` on seeing a running count down the columns of a table, which is how experts fill their capacity.

    Which tokens they drop then depends on padding and on other rows, but only in a batch that is larger than a sample.
    """

    found = False

    def __torch_dispatch__(self, operation: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        if operation.overloadpacket.__name__ == "cumsum" and not result.is_floating_point():
            self.found |= args[1] not in (-1, result.dim() - 1)
        return result


def _plain_tensors(tree: object) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if type(each) in (Tensor, torch.nn.Parameter)]


def _holds_tokens(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and bool(torch.isnan(tensor).any())
