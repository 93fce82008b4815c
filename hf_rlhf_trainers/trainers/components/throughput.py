"""The speed and the memory of training, for its logs."""

import sys
import time
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ...data.batches import token_mask
from ...distributed.context import ParallelContext
from ...host import on_host
from ...module_tree import once_per_tree


class Throughput:
    """Counts tokens since the last log, and the time that they took. It never waits for the device."""

    def __init__(self, parallel: ParallelContext) -> None:
        self._parallel = parallel
        self._tokens = self._places = self._saved = 0
        self._seconds = 0.0
        self._started: float | None = None

    def start(self) -> None:
        """Run the clock, unless it is running."""
        self._started = time.perf_counter() if self._started is None else self._started

    def stop(self) -> None:
        """Leave out the time until the next `start`, such as that of an evaluation."""
        self._seconds += 0.0 if self._started is None else time.perf_counter() - self._started
        self._started = None

    def add(self, inputs: Mapping[str, Tensor], saved: int) -> None:
        """Count a padded batch, of whose places that many were not computed."""
        if isinstance(inputs.get("input_ids"), Tensor):
            mask = on_host(token_mask(inputs))
            self._tokens += int(mask.sum())
            self._places += mask.numel()
            self._saved += saved

    def read(self) -> dict[str, float]:
        """The figures of all processes since the last read. All must call it."""
        self.stop()
        device, gather = self._parallel.args.device, self._parallel.accelerator.gather
        own = torch.tensor([[self._tokens, self._places, self._saved, self._seconds, _peak_bytes(device)]])
        every = gather(own.to(device)).cpu()
        (tokens, places, saved), (seconds, peak) = every[:, :3].sum(0).tolist(), every[:, 3:].amax(0).tolist()
        self._tokens, self._places, self._saved, self._seconds = 0, 0, 0, 0.0
        logs = {"peak_memory_gb": round(peak / 1e9, 3)} if peak else {}
        if not (places and seconds):
            return logs
        rate = tokens / self._parallel.ring_size / seconds
        return {"tokens_per_second": round(rate, 1), "tokens_saved": saved / places, **logs}


@once_per_tree
def flops_per_token(model: nn.Module) -> int:
    """`Trainer`'s estimate, for which it would count the weights again in every batch."""
    count = getattr(model, "num_parameters", None)
    return 0 if count is None else 6 * count(exclude_embeddings=True)


def _peak_bytes(device: torch.device) -> int:
    """The most that the device has held, or for a CPU the process; or 0 if that is not known."""
    if device.type != "cpu":
        peak = getattr(getattr(torch, device.type, None), "max_memory_allocated", None)
        return 0 if peak is None else peak(device)
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
