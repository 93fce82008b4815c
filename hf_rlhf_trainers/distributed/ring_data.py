"""Rings of neighbouring ranks that share a batch, as accelerate's loaders and metrics see them."""

from functools import partial

from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import gather_object, recursively_apply
from torch import Tensor
from torch.utils.data import DataLoader


def treat_rings_as_processes(accelerator: Accelerator, size: int) -> None:
    """Divide data among rings, and hear from one rank of each. A subclass's loaders and metrics then follow too."""
    accelerator.prepare_data_loader = partial(_prepare_for_rings, accelerator, size)
    accelerator.gather_for_metrics = partial(_gather_from_rings, accelerator, size)


def _prepare_for_rings(
    accelerator: Accelerator, size: int, loader: DataLoader, device_placement: bool | None = None, **_: object
) -> DataLoader:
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


def _gather_from_rings(
    accelerator: Accelerator, size: int, input_data: object, use_gather_object: bool = False
) -> object:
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
