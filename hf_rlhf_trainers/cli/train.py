"""The commands that train."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import HfArgumentParser
from transformers.trainer import TRAINER_STATE_NAME

from ..checkpoints.names import METADATA_NAME
from ..trainers.arguments import DPOArguments, GRPOArguments, ILQLArguments, PPOArguments, RewardArguments, SFTArguments
from ..trainers.dpo import DPOTrainer
from ..trainers.grpo import GRPOTrainer
from ..trainers.ilql import ILQLTrainer
from ..trainers.ppo import PPOTrainer
from ..trainers.reward import RewardTrainer
from ..trainers.sft import SFTTrainer
from .functions import reward_source
from .usage import setting_up


@dataclass
class _Inputs:
    model: str = field(metadata={"help": "A model's name or folder."})
    train_data: str = field(metadata={"help": "A JSON, JSON Lines, CSV, TSV or Parquet file, or hub_name:split."})
    eval_data: str | None = field(default=None, metadata={"help": "The same, for evaluation."})


@dataclass
class _PolicyInputs(_Inputs):
    ref_model: str | None = field(default=None, metadata={"help": "The reference. By default the model as it starts."})


@dataclass(kw_only=True)
class _OnlineInputs(_PolicyInputs):
    reward_funcs: list[str] = field(metadata={"help": "Each a module:function, a file.py:function, or a reward model."})


@dataclass(kw_only=True)
class _CriticInputs(_OnlineInputs):
    value_model: str | None = field(default=None, metadata={"help": "A critic, in place of a value head."})


_COMMANDS: dict[str, tuple[Any, Any, Any]] = {
    "sft": (SFTTrainer, SFTArguments, _Inputs),
    "reward": (RewardTrainer, RewardArguments, _Inputs),
    "ppo": (PPOTrainer, PPOArguments, _CriticInputs),
    "dpo": (DPOTrainer, DPOArguments, _PolicyInputs),
    "grpo": (GRPOTrainer, GRPOArguments, _OnlineInputs),
    "ilql": (ILQLTrainer, ILQLArguments, _Inputs),
}


def run(command: str, description: str, flags: Sequence[str]) -> int:
    """Train, save, and evaluate if there is evaluation data."""
    trainer_class, arguments_class, inputs_class = _COMMANDS[command]
    parser = HfArgumentParser((inputs_class, arguments_class), prog=f"hf-rlhf {command}", description=description)
    with setting_up():
        inputs, args = parser.parse_args_into_dataclasses(list(flags), look_for_args_file=False)
        if args.resume_from_checkpoint is None:
            _refuse_earlier_run(Path(args.output_dir))
        elif not Path(args.resume_from_checkpoint, TRAINER_STATE_NAME).is_file():
            raise ValueError(f"{args.resume_from_checkpoint} is not a checkpoint: it has no {TRAINER_STATE_NAME}.")
        options = {"train_dataset": inputs.train_data, "eval_dataset": inputs.eval_data}
        options |= {name: getattr(inputs, name) for name in ("ref_model", "value_model") if hasattr(inputs, name)}
        if isinstance(inputs, _OnlineInputs):
            options["reward_funcs"] = list(map(reward_source, inputs.reward_funcs))
        trainer = trainer_class(inputs.model, args, **options)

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
