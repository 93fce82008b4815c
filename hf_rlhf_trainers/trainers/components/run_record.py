"""What a run was started with, and which of that may change when it resumes."""

import json
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sized
from dataclasses import fields
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from transformers import EarlyStoppingCallback, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from ...checkpoints.folder import SavedFolder
from ...checkpoints.names import ARGUMENTS_NAME, RUN_RECORD_NAME
from ...checkpoints.resuming import has_optimizer
from ...data.digest import content_digests
from ...data.errors import printable
from ...data.rows import RowSource
from ...errors import naming_failed_write
from ...introspection import Model, unwrap_head
from ...trl.configs import added_fields, config_class
from ..arguments import own_options, own_value

Values = Mapping[str, Any]

LENGTH = ("max_steps", "num_train_epochs", "early_stopping_patience")
_PROCESSES, _ROWS, _DATA = "the number of processes", "the number of training rows", "the training data"

# The optimizer's and the scheduler's saved states would override these, wholly or in part.
_OPTIMIZER: tuple[str, ...] = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "optim")
_OPTIMIZER += ("optim_args", "optim_target_modules", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps")
_OPTIMIZER += ("optimizers", "optimizer_cls_and_kwargs")
# These say which rows the checkpoint's steps have used, and so which are to be skipped.
_BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps", _PROCESSES)
_POSITION: tuple[str, ...] = (_ROWS, "data_seed", "dataloader_drop_last", "train_sampling_strategy")
_POSITION += ("shuffle_dataset", "eval_split")
_POSITION += ("num_generations", "num_iterations", "num_ppo_epochs", "num_mini_batches", "generation_batch_size")
_GROUP = ("lr", "weight_decay", "betas", "eps", "momentum")
_BEST = ("metric_for_best_model", "greater_is_better")
_ADAPTER = "the adapter's "
_ADAPTER_LAYERS = ("target_modules", "target_parameters", "modules_to_save")

# Any other option applies from the checkpoint on. These are the ones among them that change what is learnt.
_STOCK_LEARNING = ("max_grad_norm", "label_smoothing_factor", "neftune_noise_alpha", "bf16", "fp16")
_NOT_LEARNING = re.compile(
    r"(vllm_(?!importance)|log_|eval_|predict_|save_|num_logged|num_completions|precompute_|steps_per_generation).*"
    r"|.*(_timeout|_num_proc|_offloading|_eval|init_kwargs|rollout_batch_size)"
    r"|fast_path|max_tokens_per_forward|max_new_tokens|max_concurrent_tool_calls|ring_attention_size"
)


class RunRecord:
    """The settings of a run, as its checkpoints keep them and as a resumed run is compared with them.

    Attributes:
        fixed: Values besides the arguments that a resumed run must share, under the names that an error gives them.
        changeable: Values that bear on what is learnt, and that apply from the checkpoint on if they change.
    """

    def __init__(self, args: TrainingArguments) -> None:
        self.args = args
        self.fixed: dict[str, object] = {}
        self.changeable: dict[str, object] = {}
        self._source: RowSource | None = None
        self._rows: object = None
        self._digests: dict[str, str] = {}
        self._facts: dict[str, object] = {}

    def take_data(self, source: object, rows: object) -> None:
        """Take the training set, as it was given and as the `rows` that are trained on."""
        self._source, self._rows, self._digests = source if isinstance(source, RowSource) else None, rows, {}

    def has_data(self, rows: object) -> bool:
        """Whether these are still the rows of `take_data`."""
        return rows is self._rows

    def digest_data(self) -> None:
        """Read the data now. By the first save a script may have changed its rows, and SIGTERM leaves little time."""
        if self._source is not None and not self._digests:
            self._digests = content_digests(self._source)

    def take_optimizer(self, optimizer: Optimizer) -> None:
        """Note the options of an optimizer that the script has made, before a checkpoint's replace them."""
        groups = ({**each, "lr": each.get("initial_lr", each.get("lr"))} for each in optimizer.param_groups)
        self._facts["optimizers"] = [{name: each[name] for name in _GROUP if name in each} for each in groups]

    def take_optimizer_class(self, kind: type[Optimizer], options: Values) -> None:
        """The same for an optimizer that the trainer is to make."""
        group = {name: options[name] for name in _GROUP if name in options}
        self._facts["optimizer_cls_and_kwargs"] = [getattr(kind, "__name__", None), group]

    def take_setup(self, model: Model, callbacks: Iterable[object]) -> None:
        """Note what is compared of the model and the callbacks."""
        config = getattr(unwrap_head(model), "peft_config", {}).get("default")
        options = {} if config is None else config.to_dict()
        self.fixed |= {f"{_ADAPTER}peft_type": None} | _adapter_shape(options)
        # Other layers are an error when the weights are loaded, but a finished run may load none.
        self.changeable |= {_ADAPTER + name: _in_order(options.get(name)) for name in _ADAPTER_LAYERS}
        self.changeable |= {_ADAPTER + name: value for name, value in options.items() if name.endswith("dropout")}
        patiences = [each.early_stopping_patience for each in callbacks if isinstance(each, EarlyStoppingCallback)]
        self._facts["early_stopping_patience"] = min(patiences, default=None)

    def save(self, folder: Path, **state: object) -> None:
        """Write what `training_args.json` does not hold."""
        with naming_failed_write(file := folder / RUN_RECORD_NAME):
            file.write_text(_as_json({"settings": self._settings(), **state}) + "\n", encoding="utf-8")

    def compare(self, saved: SavedFolder) -> dict[str, str]:
        """Raise if the saved run cannot go on with these settings. Returns other changes to what is learnt, by name."""
        before = _saved_settings(saved)
        now = json.loads(_as_json(self.args.to_dict() | self._settings()))
        changes = {name: _change(name, before, now) for name in now if name in before and before[name] != now[name]}
        moved = [*_POSITION, *(name for name in now if name.startswith(_DATA))]
        moved += () if self._keeps_step_size(before, now) else (*_BATCH, "steps_per_generation")

        fixed = ["seed", *self.fixed]
        fixed += _OPTIMIZER if has_optimizer(saved.name) else ()
        fixed += ["kl_coef"] if now.get("kl_target") is not None else ()  # It is then only the first value.
        fixed += _BEST if saved.json(TRAINER_STATE_NAME).get("best_metric") is not None and now[_BEST[0]] else ()
        skips = not self.args.ignore_data_skip
        if refused := [name for name in (*fixed, *(moved if skips else ())) if name in changes]:
            way_out = "start a new run in another output_dir, with that folder as its model"
            if set(refused) <= set(moved):
                way_out = "set ignore_data_skip, to read the data from the start of the current epoch"
            raise ValueError(
                printable(
                    f"The run in {saved} cannot resume with other settings: {listed(changes, refused)}. Use the "
                    f"earlier settings, or {way_out}."
                )
            )
        method = [name for name in self._method_options() if not _NOT_LEARNING.fullmatch(name)]
        counted = {*method, *_STOCK_LEARNING, *_OPTIMIZER, *moved, *LENGTH, *self.changeable}
        return {name: change for name, change in changes.items() if name in counted}

    def _settings(self) -> dict[str, object]:
        args, source = self.args, self._source
        processes = args.world_size * max(args.n_gpu, 1) // (own_value(args, "ring_attention_size") or 1)
        settings = {_PROCESSES: processes, **self._facts, **self.fixed, **self.changeable}
        if source is not None:
            self.digest_data()
            settings |= {f"{_DATA} ({kind})": {"digest": digest} for kind, digest in self._digests.items()}
            settings[_ROWS] = len(self._rows) if isinstance(self._rows, Sized) else None
        return settings

    def _method_options(self) -> list[str]:
        """Ours and TRL's. What a script has added to its arguments is its own business."""
        stock = {each.name for each in fields(TrainingArguments)}
        theirs = () if (config := config_class(self.args)) is None else added_fields(config)
        return [name for name in (*own_options(self.args), *theirs) if name not in stock]

    def _keeps_step_size(self, before: Values, now: Values) -> bool:
        """Whether each step has the same rows as before, however they are divided among batches and processes."""
        sizes = {math.prod(values.get(name, now[name]) for name in _BATCH) for values in (before, now)}
        by_batch = now["dataloader_drop_last"] or now["accelerator_config"].get("split_batches")
        by_batch = by_batch or any(
            each.get("steps_per_generation") and not each.get("generation_batch_size") for each in (before, now)
        )
        return len(sizes) == 1 and not by_batch and now["train_sampling_strategy"] in ("random", "sequential")


def listed(changes: Mapping[str, str], names: Collection[str]) -> str:
    """The `changes` with these `names`, as a part of a sentence."""
    return "; ".join(dict.fromkeys(change for name, change in changes.items() if name in names))


def _saved_settings(saved: SavedFolder) -> dict[str, Any]:
    """Whatever the folder says. One from another library, or from an earlier release, says less."""
    settings = saved.json(ARGUMENTS_NAME)
    states = len(list(Path(saved.name).glob("rng_state*.pth")))  # Each process has saved one.
    if settings and states and not settings.get("save_on_each_node"):
        gpus = (saved.json(TRAINER_STATE_NAME).get("train_batch_size") or 0) // settings[_BATCH[0]]
        settings[_PROCESSES] = states * max(gpus, 1) // settings.get("ring_attention_size", 1)
    return settings | _adapter_shape(saved.adapter_config) | saved.json(RUN_RECORD_NAME).get("settings", {})


def _adapter_shape(options: Values) -> dict[str, object]:
    """The options that say what an adapter's weights mean. With other values, most would load without an error."""
    return {
        _ADAPTER + name: getattr(value, "value", value)
        for name, value in options.items()
        if (isinstance(value, int | float) or name.endswith(("_pattern", "peft_type")))
        and not name.endswith(("dropout", "inference_mode", "_weights", "fan_in_fan_out"))
    }


def _in_order(names: object) -> object:
    return sorted(set(names)) if isinstance(names, list | set | tuple) else names


def _change(name: str, before: Values, now: Values) -> str:
    if any(isinstance(value := each[name], dict) and "digest" in value for each in (before, now)):
        return f"{name.partition(' (')[0]} has changed"
    return f"{name} was {before[name]} and is now {now[name]}"


def _as_json(value: object) -> str:
    return json.dumps(value, indent=2, default=str)
