"""How a run is divided among processes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import gather_object, recursively_apply
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils.data import DataLoader
from transformers import TrainingArguments


class ParallelContext:
    """The processes of a run, their rings and their distributed backend, and what those do to a loss.

    Each rank of a ring computes the ring's whole loss, and the mean of the ranks' gradients is the ring's. So DDP,
    DeepSpeed and FSDP, which take the mean over all ranks, need not know of rings.
    """

    accelerator: Accelerator

    def __init__(self, args: TrainingArguments, ring_size: int) -> None:
        if ring_size < 1 or args.world_size % ring_size:
            raise ValueError(
                f"ring_attention_size is {ring_size}, which must divide the number of processes, {args.world_size}."
            )
        self.args, self.ring_size = args, ring_size
        self.ring_group: ProcessGroup | None = None

    def attach(self, accelerator: Accelerator) -> None:
        """Take the trainer's accelerator, and have it treat a ring as it would one process."""
        self.accelerator = accelerator
        self.deepspeed_plugin: DeepSpeedPlugin = getattr(accelerator.state, "deepspeed_plugin", None)
        self.fsdp_plugin = getattr(accelerator.state, "fsdp_plugin", None)
        if self.ring_size == 1:
            return
        if self.splits_model_or_rows or self.args.train_sampling_strategy == "batch_rebalance":
            raise ValueError(
                "ring_attention_size cannot be combined with train_sampling_strategy='batch_rebalance', or with a "
                "parallelism_config for tensor, context or sequence parallelism."
            )
        self.ring_group = self.ring_group or torch.distributed.new_subgroups(self.ring_size)[0]
        # Data is divided among rings, and one rank of each is heard. A subclass's loaders and metrics then follow too.
        accelerator.prepare_data_loader = partial(_prepare_for_rings, accelerator, self.ring_size)
        accelerator.gather_for_metrics = partial(_gather_from_rings, accelerator, self.ring_size)

    @property
    def backend(self) -> str | None:
        """`DeepSpeed`, `FSDP`, or None for DDP and for one process."""
        return "DeepSpeed" if self.deepspeed_plugin is not None else "FSDP" if self.fsdp_plugin is not None else None

    @property
    def shards_weights(self) -> bool:
        """Whether no process holds all the weights."""
        return self.backend == "FSDP" if self.deepspeed_plugin is None else self.deepspeed_plugin.zero_stage == 3

    @property
    def can_gather_weights(self) -> bool:
        """Whether there is a backend, and this package can gather weights from it."""
        if self.deepspeed_plugin is None:
            return self.backend == "FSDP" and self.accelerator.is_fsdp2
        return self.deepspeed_plugin.get_value("tensor_parallel.autotp_size", 0) <= 1

    @property
    def keeps_checkpoints_sharded(self) -> bool:
        """Whether the backend's config asks not to gather a full model for each checkpoint."""
        if self.deepspeed_plugin is None:
            return self.fsdp_plugin is not None and "FULL_STATE_DICT" not in str(self.fsdp_plugin.state_dict_type)
        gathers = self.deepspeed_plugin.get_value("zero_optimization.stage3_gather_16bit_weights_on_model_save")
        return self.shards_weights and gathers is False

    @property
    def splits_model_or_rows(self) -> bool:
        """Whether tensor, context or sequence parallelism gives several processes the same rows."""
        config = self.accelerator.parallelism_config
        return config is not None and config.non_data_parallel_size > 1

    @property
    def averaged_processes(self) -> int:
        """How many processes or rings share a step's mean."""
        return self.accelerator.num_processes // self.ring_size if self.args.average_tokens_across_devices else 1

    def step_total(self, counts: Sequence[Tensor], device: torch.device) -> Tensor:
        """The sum of `counts` over a step's batches, and over the processes that share its mean."""
        total = torch.stack([torch.as_tensor(count).sum() for count in counts]).sum().to(device)
        return self.accelerator.gather(total)[:: self.ring_size].sum() if self.averaged_processes > 1 else total

    def on_each_machine(self, work: Callable[[], object]) -> None:
        """Do `work` once on each file system: first on the main machine, whose result the others may already see."""
        is_main = self.args.process_index == 0
        for is_turn in (is_main, self.args.local_process_index == 0 and not is_main):
            if is_turn:
                work()
            self.accelerator.wait_for_everyone()


def _prepare_for_rings(
    accelerator: Accelerator, size: int, loader: DataLoader, device_placement: bool | None = None, **_: object
) -> DataLoader:
    if getattr(loader, "_is_accelerate_prepared", False):
        return loader
    if accelerator.dispatch_batches:
        raise ValueError(
            "Ring attention does not work with dispatch_batches=True, since the processes of a ring need the same "
            "batch. Set it to False in accelerator_config."
        )
    config = accelerator.dataloader_config
    names = ("split_batches", "even_batches", "use_seedable_sampler", "data_seed", "non_blocking")
    return prepare_data_loader(
        loader,
        accelerator.device,
        num_processes=accelerator.num_processes // size,
        process_index=accelerator.process_index // size,
        put_on_device=device_placement is not False,
        rng_types=[*accelerator.rng_types],
        dispatch_batches=False,
        **{name: getattr(config, name) for name in (*names, "use_stateful_dataloader")},
    )


def _gather_from_rings(accelerator: Accelerator, size: int, input_data: Any, use_gather_object: bool = False) -> object:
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
