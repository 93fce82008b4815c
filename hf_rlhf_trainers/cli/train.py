"""`hf-rlhf sft` and `hf-rlhf reward`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import HfArgumentParser
from transformers.trainer import TRAINER_STATE_NAME

from ..checkpoints.names import METADATA_NAME
from ..trainers.arguments import RewardArguments, SFTArguments
from ..trainers.reward import RewardTrainer
from ..trainers.sft import SFTTrainer
from .usage import setting_up

_TRAINERS: dict[str, tuple[Any, Any]] = {"sft": (SFTTrainer, SFTArguments), "reward": (RewardTrainer, RewardArguments)}


@dataclass
class _Inputs:
    model: str = field(metadata={"help": "A model's name or folder."})
    train_data: str = field(metadata={"help": "A JSON, JSON Lines, CSV, TSV or Parquet file, or hub_name:split."})
    eval_data: str | None = field(default=None, metadata={"help": "The same, for evaluation."})


def run(command: str, description: str, flags: Sequence[str]) -> int:
    """Train, save, and evaluate if there is evaluation data."""
    trainer_class, arguments_class = _TRAINERS[command]
    parser = HfArgumentParser((_Inputs, arguments_class), prog=f"hf-rlhf {command}", description=description)
    with setting_up():
        inputs, args = parser.parse_args_into_dataclasses(list(flags), look_for_args_file=False)
        if args.resume_from_checkpoint is None:
            _refuse_earlier_run(Path(args.output_dir))
        elif not Path(args.resume_from_checkpoint, TRAINER_STATE_NAME).is_file():
            raise ValueError(f"{args.resume_from_checkpoint} is not a checkpoint: it has no {TRAINER_STATE_NAME}.")
        trainer = trainer_class(inputs.model, args, train_dataset=inputs.train_data, eval_dataset=inputs.eval_data)

    trainer.save_metrics("train", trainer.train(resume_from_checkpoint=args.resume_from_checkpoint).metrics)
    trainer.save_model()
    if inputs.eval_data is not None:
        metrics = trainer.evaluate()
        trainer.log_metrics("eval", metrics)
        trainer.save_metrics("eval", metrics)
    return 0


def _refuse_earlier_run(folder: Path) -> None:
    if any(any(folder.glob(pattern)) for pattern in (METADATA_NAME, "*.safetensors", "checkpoint-*")):
        raise ValueError(f"{folder} holds an earlier run. Choose another --output_dir, or --resume_from_checkpoint.")
