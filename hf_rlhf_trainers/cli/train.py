"""The commands that train."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hf_rlhf_trainers

from ..checkpoints.folder import SavedFolder
from ..checkpoints.names import METADATA_NAME
from ..checkpoints.resuming import check_whole, last_whole_checkpoint
from ..data.errors import printable
from ..data.sources import check_source_name
from ..models.options import Loading
from .card import card_path, write_card
from .functions import reward_source
from .inputs import CriticInputs, OnlineInputs, PolicyInputs, TrainingInputs
from .interruption import interruptible
from .plots import can_plot, draw_plots
from .preflight import check_model, check_output, check_reporting
from .settings import Settings
from .usage import setting_up

logger = logging.getLogger(__name__)

CONFIG_NAME = "run_config.yaml"
_METHODS: dict[str, tuple[str, type]] = {
    "sft": ("SFT", TrainingInputs),
    "reward": ("Reward", TrainingInputs),
    "dpo": ("DPO", PolicyInputs),
    "grpo": ("GRPO", OnlineInputs),
    "ppo": ("PPO", CriticInputs),
    "ilql": ("ILQL", TrainingInputs),
}
_EARLIER_RUN = (METADATA_NAME, "*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "checkpoint-*")


def run(command: str, description: str, flags: Sequence[str]) -> int:
    """Train, save, evaluate if there is evaluation data, and leave a record of the run."""
    method, inputs_class = _METHODS[command]
    arguments_class = getattr(hf_rlhf_trainers, f"{method}Arguments")
    with setting_up():
        settings = Settings.parse(command, description, flags, inputs_class, arguments_class)
        inputs, args = settings.build(inputs_class), settings.build(arguments_class)
        _check(inputs, args)
        args.resume_from_checkpoint = _checkpoint_to_resume(inputs.resume_from_checkpoint, args)
        args.model_init_kwargs = inputs.loading_options(args.model_init_kwargs) or None
        trainer = getattr(hf_rlhf_trainers, f"{method}Trainer")(inputs.model, args, **_trainer_options(inputs))

    card, plots = card_path(Path(args.output_dir)), can_plot(quiet=not trainer.is_world_process_zero())
    if args.should_save:
        settings.save(Path(args.output_dir, CONFIG_NAME))
    with interruptible(trainer):
        metrics = trainer.train(resume_from_checkpoint=args.resume_from_checkpoint).metrics
    trainer.save_model()
    trainer.save_state()
    _report(trainer, "train", metrics)
    if inputs.eval_data is not None:
        metrics |= _report(trainer, "eval", trainer.evaluate())
    pictures = draw_plots(trainer) if plots else []
    if inputs.eval_data is not None and args.do_predict:
        trainer.save_predictions(trainer.predict(inputs.eval_data))
    if args.should_save:
        write_card(card, settings, trainer, metrics, pictures)
        print(printable(f"The model is in {args.output_dir}. {card} says how to load it."))
    if args.push_to_hub:
        trainer.create_model_card = lambda **_: None  # It would replace the one above.
        trainer.push_to_hub()
    trainer.accelerator.end_training()
    return 0


def _check(inputs: Any, args: Any) -> None:
    for name in filter(None, (inputs.train_data, inputs.eval_data)):
        check_source_name(name)
    if inputs.eval_data is None and (args.eval_strategy != "no" or args.eval_on_start):
        raise ValueError("Evaluation needs --eval_data. Pass it, or leave out --eval_strategy and --eval_on_start.")
    if args.do_predict and (inputs.eval_data is None or not getattr(args, "predict_with_generate", True)):
        needs = "--eval_data" + " and --predict_with_generate" * hasattr(args, "predict_with_generate")
        logger.warning(f"--do_predict needs {needs}, so no predictions will be written.")
        args.do_predict = False
    check_output(args.output_dir)
    check_reporting(args)
    adapter, saved = inputs.adapter, inputs.saved(args.model_init_kwargs)
    if adapter and saved.adapter_config:
        raise ValueError(f"{saved} is an adapter. Leave out --lora_rank to train it on, or export it first.")
    if Loading.parse(inputs.loading_options(args.model_init_kwargs)).quantizes and not (
        adapter or saved.adapter_config
    ):
        raise ValueError("Quantised weights cannot be trained. Add --lora_rank, to train an adapter on them.")


def _checkpoint_to_resume(asked: bool | str | None, args: Any) -> str | None:
    folder = Path(args.output_dir)
    is_used = any(any(folder.glob(pattern)) for pattern in _EARLIER_RUN)
    if asked is True:
        return last_whole_checkpoint(folder, quiet=args.process_index != 0)
    if asked:
        check_whole(asked, need_optimizer=False)
        if is_used and Path(asked).resolve().parent != folder.resolve() and args.process_index == 0:
            logger.warning(printable(f"{folder} holds an earlier run, which the one from {asked} will overwrite."))
    elif is_used:
        raise ValueError(f"{folder} holds an earlier run. Choose another --output_dir, or --resume_from_checkpoint.")
    return asked or None


def _trainer_options(inputs: Any) -> dict[str, Any]:
    options = {"train_dataset": inputs.train_data, "eval_dataset": inputs.eval_data, "peft_config": inputs.adapter}
    models = {name: getattr(inputs, name) for name in ("ref_model", "value_model") if hasattr(inputs, name)}
    if isinstance(inputs, OnlineInputs):
        options["reward_funcs"] = list(map(reward_source, inputs.reward_funcs))
    for name in (*models.values(), *options.get("reward_funcs", ())):
        if isinstance(name, str):
            check_model(SavedFolder(name))
    return options | models


def _report(trainer: Any, split: str, metrics: dict[str, float]) -> dict[str, float]:
    trainer.log_metrics(split, metrics)
    trainer.save_metrics(split, metrics)
    return metrics
