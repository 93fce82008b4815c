"""Rings of processes that share a batch."""

from functools import partial
from typing import Any

import torch
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import gather_object, recursively_apply
from torch import Tensor
from torch.utils.data import DataLoader

from .accumulation import AccumulationMixin
from .fast_path import FastPathMixin
from .loaders import LoadersMixin


class RingMixin(AccumulationMixin, FastPathMixin, LoadersMixin):
    """With `ring_attention_size`, divides the data among rings of neighbouring ranks, and hears from one rank of each.

    Each rank computes its ring's whole loss, and the mean of the ranks' gradients is the ring's. So the engines, which
    take the mean over all ranks, need not know of rings.
    """

    def __init__(self, **arguments: Any) -> None:
        self.args = arguments["args"]
        size = self._own_option("ring_attention_size")
        self._ring_size = 1 if size is None else size
        if self._ring_size < 1 or self.args.world_size % self._ring_size:
            raise ValueError(
                f"ring_attention_size is {size}, which must divide the number of processes, {self.args.world_size}."
            )
        super().__init__(**arguments)

    def create_accelerator_and_postprocess(self) -> None:
        """Create the accelerator, and have it treat a ring as it would one process."""
        super().create_accelerator_and_postprocess()
        if self._ring_size == 1:
            return
        if self._splits_model_or_rows or self.args.train_sampling_strategy == "batch_rebalance":
            raise ValueError(
                "ring_attention_size works neither with batch_rebalance nor with a parallelism_config that splits rows."
            )
        self._ring_group = self._ring_group or torch.distributed.new_subgroups(self._ring_size)[0]
        # On this trainer's own accelerator, so that a subclass's loaders and metrics follow too.
        self.accelerator.prepare_data_loader = partial(_prepare_for_rings, self.accelerator, self._ring_size)
        self.accelerator.gather_for_metrics = partial(_gather_from_rings, self.accelerator, self._ring_size)
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )

    def get_total_train_batch_size(self, args: Any) -> int:
        """The number of examples in one optimizer step."""
        return super().get_total_train_batch_size(args) // self._ring_size

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """This process's share of a batch's operations."""
        return super().floating_point_ops(inputs) // self._ring_size

    def _track_num_input_tokens(self, inputs: dict[str, Any]) -> None:
        before = self.state.num_input_tokens_seen
        super()._track_num_input_tokens(inputs)
        self.state.num_input_tokens_seen = before + (self.state.num_input_tokens_seen - before) // self._ring_size


def _prepare_for_rings(
    accelerator: Any, size: int, loader: DataLoader, device_placement: bool | None = None, **_: Any
) -> Any:
    if getattr(loader, "_is_accelerate_prepared", False):
        return loader
    if accelerator.dispatch_batches:
        raise ValueError("dispatch_batches=True cannot give the ranks of a ring the same batch.")
    names = (
        "split_batches",
        "even_batches",
        "use_seedable_sampler",
        "data_seed",
        "non_blocking",
        "use_stateful_dataloader",
    )
    return prepare_data_loader(
        loader,
        accelerator.device,
        num_processes=accelerator.num_processes // size,
        process_index=accelerator.process_index // size,
        put_on_device=device_placement is not False,
        rng_types=[*accelerator.rng_types],
        dispatch_batches=False,
        **{name: getattr(accelerator.dataloader_config, name) for name in names},
    )


def _gather_from_rings(accelerator: Any, size: int, input_data: Any, use_gather_object: bool = False) -> Any:
    """`gather_for_metrics`, from the first rank of each ring."""
    state = accelerator.gradient_state
    rows = slice(state.remainder if state.end_of_dataloader and state.remainder > 0 else None)
    try:
        recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    if use_gather_object:
        return gather_object(input_data if accelerator.process_index % size == 0 else [])[rows]

    def first_of_each_ring(gathered: Tensor) -> Tensor:
        return gathered.unflatten(0, (accelerator.num_processes, -1))[::size].flatten(0, 1)[rows]

    return recursively_apply(first_of_each_ring, accelerator.gather(input_data))
