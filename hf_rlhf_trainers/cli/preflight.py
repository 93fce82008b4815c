"""Checks for mistakes that would otherwise appear only after the model has loaded."""

import os
from contextlib import nullcontext, suppress
from pathlib import Path

import torch
from transformers import SchedulerType, Trainer, get_scheduler
from transformers.integrations import INTEGRATION_TO_CALLBACK, get_available_reporting_integrations
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from ..checkpoints.folder import SavedFolder
from ..errors import require
from ..trainers.arguments import BaseArguments
from ..trainers.validation import check_ranges
from .usage import not_a_choice


def check_model(saved: SavedFolder) -> SavedFolder:
    """Return `saved`, or raise if no model has that name."""
    with nullcontext() if saved.is_local else suppress(OSError, ValueError):
        if saved.file(CONFIG_NAME, ADAPTER_CONFIG_NAME):
            return saved
    if saved.is_local:
        inside = sorted(Path(saved.name).glob("checkpoint-*"), key=lambda folder: (len(folder.name), folder.name))
        hint = f" Its latest checkpoint is {inside[-1]}." if inside else ""
        raise ValueError(f"{saved} holds no model: it has no {CONFIG_NAME} or {ADAPTER_CONFIG_NAME}.{hint}")
    raise ValueError(
        f"There is no model {saved}: no folder has that name, and it was not found on the Hub. For a private or gated "
        "model, log in with hf auth login."
    )


def check_arguments(args: BaseArguments) -> None:
    """Raise for the stock arguments that transformers checks only when it comes to use them."""
    folder = Path(args.output_dir).absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ValueError(f"--output_dir {args.output_dir} cannot be written: {existing} is a file, or is read-only.")
    sizes = ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps")
    check_ranges(args, positive=sizes, not_negative=("learning_rate", "dataloader_num_workers"))
    check_ranges(args, positive=[name for name in ("generation_num_beams",) if hasattr(args, name)])
    if args.dataloader_persistent_workers and not args.dataloader_num_workers:
        raise ValueError("--dataloader_persistent_workers needs --dataloader_num_workers.")
    if args.use_liger_kernel:
        require("liger_kernel", "--use_liger_kernel")
    for name in sorted({*(args.report_to or ())} - {*get_available_reporting_integrations(), "all", "none"}):
        if name not in INTEGRATION_TO_CALLBACK:
            raise ValueError(not_a_choice("--report_to", name, ["none", *INTEGRATION_TO_CALLBACK]))
        raise ValueError(f"--report_to {name} needs that library. Install it with: pip install {name}")


def check_optimization(args: BaseArguments) -> None:
    """Raise if there is no step to take, or the optimizer's library or the schedule's keywords are wrong."""
    check_ranges(args, positive=["num_train_epochs"] if args.max_steps <= 0 else [])
    with suppress(ValueError):  # Some optimizers say no more without the model.
        Trainer.get_optimizer_cls_and_kwargs(args)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], args.learning_rate or 1.0)
    schedule, keywords = SchedulerType(args.lr_scheduler_type), args.lr_scheduler_kwargs
    try:
        get_scheduler(schedule, optimizer, 0, 10**9, dict(keywords or {}))  # type: ignore[arg-type]  # JSON is parsed.
    except (TypeError, ValueError) as error:
        raise ValueError(f"--lr_scheduler_kwargs do not fit {schedule.value}: {error}") from error
