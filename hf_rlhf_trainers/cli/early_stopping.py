"""Early stopping from the command line: the settings that it implies, and transformers' callback."""

import logging
import re
from dataclasses import replace
from typing import Any

import transformers
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..data.errors import printable
from ..data.sources import is_named_sets
from .inputs import TrainingInputs
from .settings import Settings

logger = logging.getLogger(__name__)

# transformers takes every metric but a loss to be better when it is greater.
_LOWER_IS_BETTER = re.compile(r"(^|[_/])(perplexity|kl|mse|mae|failure_frequency)($|/)")


def with_early_stopping(settings: Settings) -> Settings:
    """The settings with what early stopping needs and the user has left out. Raises if it cannot work."""
    given = {name: value for name, value in settings.given.items() if value is not None}
    defaults = _defaults(given, is_rewarded="reward_funcs" in settings.options)
    if _LOWER_IS_BETTER.search(given.get("metric_for_best_model", "")):
        defaults["greater_is_better"] = False
    return replace(
        settings, given={**settings.given, **{name: defaults[name] for name in defaults if name not in given}}
    )


def early_stopping(inputs: TrainingInputs) -> list[TrainerCallback]:
    """The callback, if it is asked for."""
    patience = inputs.early_stopping_patience
    return [] if patience is None else [EarlyStoppingCallback(patience, inputs.early_stopping_threshold)]


class EarlyStoppingCallback(transformers.EarlyStoppingCallback):
    """transformers' callback, which here counts each step at most once and says why the run stops."""

    _counted_step: int | None = None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """With `eval_on_start`, every resume would otherwise use up some patience."""
        super().on_train_begin(args, state, control)
        self._counted_step = state.global_step

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: Any = (), **_: Any
    ) -> None:
        """Count an evaluation that follows training steps. Of several evaluation sets, only one has the metric."""
        name = "eval_" + str(args.metric_for_best_model).removeprefix("eval_")
        if name not in metrics or self._counted_step in (None, state.global_step):
            return
        self._counted_step = state.global_step
        super().on_evaluate(args, state, control, metrics)
        count = self.early_stopping_patience_counter
        if count < self.early_stopping_patience or state.global_step >= state.max_steps:
            return
        control.should_save |= args.save_strategy in ("steps", "epoch")  # As at any other last step.
        if state.is_world_process_zero:
            reason = f"{name} has not improved for {count} evaluation{'s' * (count > 1)}"
            logger.warning(printable(f"Stopping early at step {state.global_step}: {reason}."))


def _defaults(given: dict[str, Any], is_rewarded: bool) -> dict[str, object]:
    patience, threshold = given.get("early_stopping_patience"), given.get("early_stopping_threshold", 0)
    if patience is None:
        if threshold:
            raise ValueError("--early_stopping_threshold needs --early_stopping_patience.")
        return {}
    if patience < 1 or not threshold >= 0:
        raise ValueError("--early_stopping_patience must be 1 or more, and --early_stopping_threshold 0 or more.")
    if not (given.get("eval_data") or given.get("eval_split")):
        raise ValueError("Early stopping needs evaluation data. Add --eval_data or --eval_split.")
    if (strategy := given.get("eval_strategy", "no")) == "no":
        raise ValueError(
            "Early stopping needs evaluations during training. Add --eval_strategy epoch, or --eval_strategy steps "
            "and --eval_steps."
        )
    first_set = f"{next(iter(given['eval_data']))}_" if is_named_sets(given.get("eval_data")) else ""
    defaults: dict[str, object] = {"metric_for_best_model": first_set + ("reward" if is_rewarded else "loss")}

    # The best model can be restored only if every evaluation has its checkpoint.
    saving: dict[str, object] = {} if given.get("save_strategy") == "best" else {"save_strategy": strategy}
    if saving and strategy == "steps":
        saving["save_steps"] = given.get("eval_steps") or given.get("logging_steps", TrainingArguments.logging_steps)
    saving["load_best_model_at_end"] = True
    is_possible = all(given.get(name, value) == value for name, value in saving.items())
    return defaults | saving if is_possible else defaults
