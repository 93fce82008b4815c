"""Activation memory on each rank for one long row, as the ring grows.

    python benchmarks/ring_memory.py --tokens 8192

Each size is one launch of CPU processes, which run a reward model with random weights forward and backward. Activations
are the tensors that the forward pass keeps for backward, without the weights. The peak is the most that torch's
allocator held during both passes beyond the weights, and so includes their gradients and the blocks that go round.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from torch import distributed
from transformers import AutoConfig

from hf_rlhf_trainers import RewardModel


def measure(rank: int, size: int, store: str, options: argparse.Namespace) -> None:
    """Run one rank, and have the first print the largest figures of any."""
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", init_method=Path(store).as_uri(), rank=rank, world_size=size)
    torch.manual_seed(0)
    model = RewardModel.from_backbone(AutoConfig.from_pretrained(options.model), dtype=torch.float32).train()
    input_ids = torch.randint(model.config.vocab_size, (1, options.tokens))
    weights, kept = {weight.data_ptr() for weight in model.parameters()}, {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.profiler.profile(profile_memory=True) as profile:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            reward = model(input_ids, ring_group=distributed.group.WORLD if size > 1 else None)
        reward.sum().backward()
    events = (event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    figures = torch.tensor([sum(kept.values()), torch.tensor(changes).cumsum(0).max()])
    distributed.all_reduce(figures, distributed.ReduceOp.MAX)
    if rank == 0:
        activations, peak = (figures / 1e6).tolist()
        print(f"ring of {size}: activations {activations:,.0f} MB, peak {peak:,.0f} MB, reward {reward.item():.5f}")
    distributed.destroy_process_group()


def main() -> None:
    """Measure each size in turn."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 2, 4])
    options = parser.parse_args()
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(measure, (size, f"{folder}/store", options), nprocs=size)


if __name__ == "__main__":
    main()
