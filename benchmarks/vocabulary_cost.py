"""Estimate what the vocabulary loss costs on an H100, without one; or measure it on the device at hand.

The estimate traces the library's code and the stock loss on tensors that hold no data. An operation takes the longest
of its FLOPs at 700 TFLOP/s, its bytes at 2.8 TB/s and a launch. A Triton kernel counts by its bytes. Memory is the peak
of all that forward and backward allocate, the gradients included.
"""

import argparse
import statistics
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.nn.functional import cross_entropy, linear
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_rlhf_trainers.kernels import devices, linear_head
from hf_rlhf_trainers.kernels.vocabulary import LinearHead, summed_cross_entropy, token_scores

FLOP_RATE, BYTE_RATE, LAUNCH_SECONDS = 700e12, 2.8e12, 5e-6

aten = torch.ops.aten
_ALLOCATIONS = (aten.empty, aten.empty_like, aten.new_empty)
_LOOKUPS = (aten.gather, aten.nll_loss_forward, aten.nll_loss_backward)  # They read little of their large input.

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From hidden states [tokens, width], a weight [vocabulary, width] and targets [tokens] to a number."""


class Case(NamedTuple):
    """A loss and its sizes. With `autocast` the weight and the hidden states are in fp32."""

    task: str
    trains_head: bool
    tokens: int = 8192
    width: int = 4096
    vocabulary: int = 151_936
    autocast: bool = False

    @property
    def name(self) -> str:
        head = "frozen" if not self.trains_head else "fp32 under autocast" if self.autocast else "trained"
        return f"{self.task} | {head} | {self.tokens:,}"

    @property
    def product_seconds(self) -> float:
        """What the products that no method can avoid take on an H100."""
        return (2 + self.trains_head) * 2 * self.tokens * self.width * self.vocabulary / FLOP_RATE

    def ours(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        if self.task == "SFT":
            return summed_cross_entropy(hidden, LinearHead(weight), targets, torch.ones_like(targets))[0]
        return token_scores(hidden, LinearHead(weight), targets)[0].sum()

    def stock(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        """As in transformers. Unlike ours it computes no entropy, and unlike a model it does not return the logits."""
        return cross_entropy(linear(hidden, weight).float(), targets, reduction="none").sum()

    def step(self, loss: Loss, device: str, dtype: torch.dtype) -> Callable[[], object]:
        """Make the inputs, and return a function that runs forward and backward in `dtype`."""
        stored = torch.float32 if self.autocast else dtype
        hidden = torch.randn(self.tokens, self.width, device=device, dtype=stored).requires_grad_()
        weight = torch.randn(self.vocabulary, self.width, device=device, dtype=stored).mul_(0.02)
        targets = torch.randint(self.vocabulary, (self.tokens,), device=device)
        trained = [hidden, weight.requires_grad_()] if self.trains_head else [hidden]

        def run() -> object:
            with torch.autocast(device, dtype, enabled=stored != dtype):
                value = loss(hidden, weight, targets)
            return torch.autograd.grad(value, trained)

        return run


class Cost(NamedTuple):
    """The time of forward and backward, and the most that they allocate."""

    seconds: float
    peak_bytes: float


class Tracer(TorchDispatchMode):
    """Adds up the time that an H100 would take, and follows the memory in use."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds, self.held_bytes, self.peak_bytes = 0.0, 0, 0

    def launch(self, *tensors: Tensor, flops: int = 0) -> None:
        """Count a kernel that reads or writes each of `tensors` once."""
        traffic = sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors)
        self.seconds += max(flops / FLOP_RATE, traffic / BYTE_RATE, LAUNCH_SECONDS)

    def __torch_dispatch__(
        self,
        operation: torch._ops.OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kind, kwargs = operation.overloadpacket, kwargs or {}
        # torch 2.11 cannot run this one product without data.
        result = kwargs["out"] if operation is aten.addmm.dtype_out else operation(*args, **kwargs)
        inputs, outputs = ([x for x in tree_leaves(each) if isinstance(x, Tensor)] for each in (args, result))
        if all(each.alias_info is None for each in operation._schema.returns):
            for output in outputs:
                self._hold(output.untyped_storage().nbytes())
                weakref.finalize(output.untyped_storage(), self._hold, -output.untyped_storage().nbytes())
        if outputs and not operation.is_view and kind not in _ALLOCATIONS:
            flops = 2 * outputs[0].numel() * len(inputs[-1]) if kind in (aten.mm, aten.addmm, aten.addmm_) else 0
            self.launch(*outputs, *([] if kind in _LOOKUPS else inputs), flops=flops)
        return result

    def _hold(self, change: int) -> None:
        self.held_bytes += change
        self.peak_bytes = max(self.peak_bytes, self.held_bytes)


def estimate(case: Case, loss: Loss) -> Cost:
    """The cost in bf16 on an H100, by the model above."""
    tracer = Tracer()
    on_cuda = devices.Backend(
        devices.ACCELERATOR_SIZES,
        update_statistics_=lambda _, *tensors: tracer.launch(*tensors),
        write_gradient_=lambda _, *tensors: tracer.launch(*tensors),
        add_product_=devices.fused_add_product_,
    )
    with FakeTensorMode(), patch.object(linear_head, "backend_for", return_value=on_cuda):
        step = case.step(loss, "cpu", torch.bfloat16)
        with tracer:
            step()
    return Cost(tracer.seconds, tracer.peak_bytes)


def measure(case: Case, loss: Loss, repeats: int = 3) -> Cost:
    """The cost in bf16 on a GPU, or the time in fp32 on a CPU. It is NaN if the memory does not suffice."""
    on_gpu, seconds = torch.cuda.is_available(), []
    step = case.step(loss, *(("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)))
    synchronize = torch.cuda.synchronize if on_gpu else torch.cpu.synchronize
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    try:
        for _ in range(1 + repeats):  # The first compiles and tests the kernels.
            start = time.perf_counter()
            step()
            synchronize()
            seconds.append(time.perf_counter() - start)
    except torch.OutOfMemoryError:
        return Cost(torch.nan, torch.nan)
    peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() if on_gpu else torch.nan
    return Cost(statistics.median(seconds[1:]), peak)


def cases(**sizes: int) -> list[Case]:
    """Both tasks with a trained and a frozen head, then under autocast, then with four times the tokens."""
    plain = [Case(task, trains, **sizes) for task in ("SFT", "Log-probabilities") for trains in (True, False)]
    cast = [case._replace(autocast=True) for case in plain if case.trains_head]
    return [*plain, *cast, *(case._replace(tokens=4 * case.tokens) for case in plain)]


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", action="store_true", help="time both losses on this machine")
    for name in ("tokens", "width", "vocabulary"):
        parser.add_argument(f"--{name}", type=int)
    options = vars(parser.parse_args())
    measures, on_gpu = options.pop("measure"), torch.cuda.is_available()
    on_cpu = measures and not on_gpu
    sizes = {"tokens": 512, "width": 512, "vocabulary": 50_304} if on_cpu else {}
    chosen = cases(**sizes | {name: size for name, size in options.items() if size})
    device = f"in bf16 on {torch.cuda.get_device_name()}" if on_gpu else f"in fp32 on {torch.get_num_threads()} threads"
    print(f"Measured {device}" if measures else "An estimate, not a measurement, for bf16 on an H100", end="")
    print(f": width {chosen[0].width:,}, vocabulary {chosen[0].vocabulary:,}.\n")
    ratio = "Stock / ours" if measures else "Ours / products"
    print(f"| Loss | Head | Tokens | Ours, ms | Stock, ms | {ratio} | Ours, GB | Stock, GB |\n{'|---' * 8}|")
    for case in (case for case in chosen if not (on_cpu and case.autocast)):
        ours, stock = ((measure if measures else estimate)(case, loss) for loss in (case.ours, case.stock))
        times = stock.seconds / ours.seconds if measures else ours.seconds / case.product_seconds
        cells = [f"{1e3 * ours.seconds:.0f}", f"{1e3 * stock.seconds:.0f}", f"{times:.2f}x"]
        cells += ["" if on_cpu else f"{cost.peak_bytes / 1e9:.1f}" for cost in (ours, stock)]
        print(f"| {case.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
