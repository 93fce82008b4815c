"""The commands that train."""

import logging
import signal
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote

from transformers import ProgressCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

import hf_rlhf_trainers

from ..checkpoints.folder import SavedFolder
from ..data.errors import printable
from ..data.sources import check_source_names, is_named_sets
from ..errors import naming_failed_write
from ..metrics.output_files import PREDICTIONS_NAME
from ..models.options import Loading
from ..trainers.arguments import BaseArguments
from ..trainers.base import BaseTrainer
from ..trainers.components.episode_report import is_reward
from .card import card_path, write_card
from .early_stopping import early_stopping, with_early_stopping
from .inputs import (
    CriticInputs,
    OnlineInputs,
    PolicyInputs,
    SamplingInputs,
    TeacherInputs,
    TrainingInputs,
    reward_source,
)
from .interruption import interruptible, remembering_signals
from .preflight import check_arguments, check_model, check_optimization
from .resuming import RESULTS_NAME, OutputFolder
from .settings import Settings
from .usage import UsageError, setting_up

logger = logging.getLogger(__name__)

_METHODS: dict[str, tuple[str, type[TrainingInputs]]] = {
    "sft": ("SFT", TrainingInputs),
    "reward": ("Reward", TrainingInputs),
    "dpo": ("DPO", PolicyInputs),
    "kto": ("KTO", PolicyInputs),
    "grpo": ("GRPO", OnlineInputs),
    "ppo": ("PPO", CriticInputs),
    "ilql": ("ILQL", TrainingInputs),
    "distill": ("Distillation", TeacherInputs),
}
_MODELS = ("ref_model", "value_model", "teacher_model")


def run(command: str, description: str, flags: Sequence[str]) -> int:
    """Train, save, evaluate if there is evaluation data, and leave a record of the run."""
    method, inputs_class = _METHODS[command]
    arguments_class = getattr(hf_rlhf_trainers, f"{method}Arguments")
    with setting_up():
        settings = Settings.parse(command, description, flags, inputs_class, arguments_class)
        settings = with_early_stopping(_logging_often(settings))
        inputs, args = settings.build(inputs_class), settings.build(arguments_class)
        trains = settings.given.get("do_train", True)
        loading = inputs.loading_options(settings.given.get("model_init_kwargs"))
        _check(inputs, args, trains, loading)
        args.resume_from_checkpoint = inputs.resume_from_checkpoint or None
        args.model_init_kwargs = loading or None
        if not trains and args.max_length is None:
            args.max_length = inputs.saved(loading).metadata.max_length
        args.dataloader_pin_memory &= args.device.type != "cpu"  # Or torch warns about it.

    with interruptible(args), ExitStack() as until_exit:
        with remembering_signals(), setting_up():
            folder = OutputFolder(settings, inputs, args, until_exit)
            trainer = getattr(hf_rlhf_trainers, f"{method}Trainer")(inputs.model, args, **_trainer_options(inputs))
            has_finished = trains and folder.has_finished(trainer)
        if not trains:
            report_metrics(trainer, "eval", trainer.evaluate())
            _predict(trainer, inputs.eval_data)
        elif not has_finished:
            _train_and_save(trainer, settings, folder)
        elif trainer.is_world_process_zero():
            print(printable(f"The run in {args.output_dir} has already finished. Nothing was changed."))
    trainer.accelerator.end_training()
    return 0


def _train_and_save(trainer: BaseTrainer, settings: Settings, folder: OutputFolder) -> None:
    args, signals = trainer.args, trainer.run_control.signals
    card, plots = card_path(folder.path), can_plot(quiet=not trainer.is_world_process_zero())
    if plots:
        from .plots import LiveCurves

        trainer.add_callback(LiveCurves())
    signals.numbers.append(signal.SIGINT)
    metrics = _train(trainer, folder)
    with signals.deferring():  # There may be no checkpoint of the last step.
        trainer.save_model()
        with naming_failed_write(folder.path):
            trainer.save_state()
    trainer.divergence_guard.check_ended_well(trainer.state.global_step, args.output_dir)
    try:
        _finish(trainer, settings, metrics, card, plots)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"Training was complete, and the model is in {args.output_dir}.") from None
    folder.end(trainer)
    if args.should_save:
        print(printable(f"The model is in {args.output_dir}. {card} says how to load it."))


def can_plot(quiet: bool) -> bool:
    """Whether matplotlib is there. If not, say what to install."""
    if not (is_there := find_spec("matplotlib") is not None) and not quiet:
        logger.warning('Curves need matplotlib, so none will be drawn. Install "hf-rlhf-trainers[plots]".')
    return is_there


def _logging_often(settings: Settings) -> Settings:
    """Log every 10 steps, because 500 would leave most runs without a curve, unless evaluation uses that interval."""
    is_shared = settings.given.get("eval_strategy") == "steps" and not settings.given.get("eval_steps")
    if is_shared or "logging_steps" in settings.given:
        return settings
    return replace(settings, given={**settings.given, "logging_steps": 10})


def _train(trainer: BaseTrainer, folder: OutputFolder) -> dict[str, float]:
    """Until the loop begins, a failure is blamed on the settings, and those of an earlier run are kept."""
    trainer.add_callback(beginning := _Beginning(folder))
    try:
        metrics = trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint).metrics
    except BaseException as error:
        if (bar := getattr(trainer.pop_callback(ProgressCallback), "training_bar", None)) is not None:
            bar.close()  # Or it would draw itself over the message.
        if isinstance(error, KeyError) and "metric_for_best_model" in str(error):
            raise UsageError(error.args[0]) from error
        with setting_up() if beginning.step is None else nullcontext():
            raise
    earlier = SavedFolder(folder.path).json(RESULTS_NAME) if trainer.run_control.is_finished else {}
    is_of_this_end = bool(earlier) and earlier.get("epoch") == trainer.state.epoch  # The run may have been extended.
    return earlier if is_of_this_end else report_metrics(trainer, "train", metrics)


class _Beginning(TrainerCallback):
    def __init__(self, folder: OutputFolder) -> None:
        self.folder = folder
        self.step: int | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self.step = state.global_step
        self.folder.begin()
        if state.global_step and state.is_world_process_zero:  # A scheduler's log has no progress bar to show it.
            print(f"Resuming from the checkpoint of step {state.global_step} of {state.max_steps}.", flush=True)


def _finish(trainer: BaseTrainer, settings: Settings, metrics: dict[str, float], card: Path, plots: bool) -> None:
    args, eval_data = trainer.args, settings.given.get("eval_data")
    if trainer.eval_dataset is not None:
        metrics = metrics | report_metrics(trainer, "eval", trainer.evaluate())
    pictures = []
    if plots:
        from .plots import draw_plots

        pictures = draw_plots(trainer)
    _predict(trainer, eval_data)
    if args.should_save:
        with naming_failed_write(card):
            write_card(card, settings, trainer, metrics, pictures)
    if args.push_to_hub:
        trainer.create_model_card = lambda **_: None  # type: ignore[method-assign]  # It would replace the one above.
        trainer.push_to_hub()


def _predict(trainer: BaseTrainer, data: object) -> None:
    if trainer.args.do_predict and is_named_sets(data):
        for name, each in data.items():
            path = Path(trainer.args.output_dir, PREDICTIONS_NAME)
            trainer.save_predictions(trainer.predict(each), path.with_stem(f"{path.stem}_{quote(str(name), safe='')}"))
    elif trainer.args.do_predict:
        trainer.save_predictions(trainer.predict(data or trainer.eval_dataset))


def _check(inputs: TrainingInputs, args: BaseArguments, trains: bool, loading: dict[str, object]) -> None:
    check_source_names([inputs.train_data, inputs.eval_data or None])
    evaluates = inputs.eval_data or args.eval_split
    if not evaluates and (args.eval_strategy != "no" or args.eval_on_start or not trains):
        raise ValueError(
            "Evaluation needs --eval_data or --eval_split. Add one, or leave out what asks for an evaluation: "
            "--eval_strategy, --eval_on_start or --do_train false."
        )
    if not trains and inputs.resume_from_checkpoint:
        raise ValueError("To evaluate a checkpoint without training, pass it as --model.")
    if args.do_eval and not evaluates:
        logger.warning("--do_eval needs --eval_data, so nothing will be evaluated.")
    if args.do_predict and (not evaluates or not getattr(args, "predict_with_generate", True)):
        needs = "--eval_data" + " and --predict_with_generate" * hasattr(args, "predict_with_generate")
        logger.warning(f"--do_predict needs {needs}, so no predictions will be written.")
        args.do_predict = False
    check_arguments(args)
    check_optimization(args)
    adapter, saved = inputs.adapter, inputs.saved(loading)
    if adapter and saved.adapter_config:
        raise ValueError(
            f"{saved} is an adapter already. To go on training it, leave out --lora_rank and --peft_config. To train a "
            "new adapter on top of it, merge it first with hf-rlhf export."
        )
    if Loading.parse(loading).quantizes and not (adapter or saved.adapter_config):
        raise ValueError("Quantised weights cannot be trained. Add --lora_rank, to train an adapter on them.")


def _trainer_options(inputs: TrainingInputs) -> dict[str, object]:
    data = {"train_dataset": inputs.train_data, "eval_dataset": inputs.eval_data or None}
    models = {name: getattr(inputs, name) for name in _MODELS if hasattr(inputs, name)}
    online = _online_options(inputs) if isinstance(inputs, SamplingInputs) else {}
    for name in (*models.values(), *online.get("reward_funcs", ())):
        if isinstance(name, str):
            check_model(SavedFolder(name))
    return {**data, **models, **online, "peft_config": inputs.adapter, "callbacks": early_stopping(inputs)}


def _online_options(inputs: SamplingInputs) -> dict[str, Any]:
    def function(name: str) -> object:
        if isinstance(found := reward_source(name), str):
            raise ValueError(f"Name a tool or an environment as module:function or file.py:function, not as {name}.")
        return found

    options: dict[str, Any] = {}
    if isinstance(inputs, OnlineInputs):
        if not (inputs.reward_funcs or inputs.environment_factory):
            raise ValueError("--reward_funcs is required, unless an --environment_factory gives the rewards.")
        options["reward_funcs"] = list(map(reward_source, inputs.reward_funcs or ()))
    options["tools"] = list(map(function, inputs.tools or ()))
    return options | {"environment_factory": inputs.environment_factory and function(inputs.environment_factory)}


def report_metrics(trainer: BaseTrainer, split: str, metrics: dict[str, float]) -> dict[str, float]:
    """Print a split's metrics and save them in the output folder."""
    rewards = {name: value for name, value in metrics.items() if is_reward(name.partition("_")[2])}
    if {"final_reward", f"{split}_reward"} & rewards.keys() and trainer.is_world_process_zero():
        print(printable(", ".join(f"{name} = {value:.4g}" for name, value in rewards.items())))
    trainer.log_metrics(split, metrics)
    with naming_failed_write(Path(trainer.args.output_dir)):
        trainer.save_metrics(split, metrics)
    return metrics
