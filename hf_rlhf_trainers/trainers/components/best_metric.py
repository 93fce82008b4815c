"""Finding out before the first step whether evaluation gives the `metric_for_best_model`."""

from collections.abc import Callable, Iterable
from itertools import islice

from transformers import TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_callback import CallbackHandler

from ...data.preprocess import EncodedRows
from ...data.rows import Rows, RowSource
from ...forward.hooks import overriding
from ...random_state import keeping_random_state
from .pipeline import DataPipeline


def _scripts_own(callbacks: Iterable[TrainerCallback], hook: str) -> list[TrainerCallback]:
    """The callbacks that have this hook from outside transformers and this package, and so may add to the metrics."""
    libraries = ("transformers.", f"{__name__.partition('.')[0]}.")
    return [each for each in callbacks if not getattr(each, hook).__module__.startswith(libraries)]


def check_best_metric(
    data: DataPipeline,
    eval_dataset: Rows,
    evaluate: Callable[..., dict[str, float]],
    needs_all_rows: bool,
    handler: CallbackHandler,
    state: TrainerState,
) -> None:
    """Raise unless `evaluate` gives that metric: for one batch of each set or, failing that, for all rows.

    No callback sees these evaluations. As a last resort the metrics go to the script's `on_log`, which may add it.
    """
    args, loggers = data.args, _scripts_own(handler.callbacks, "on_log")
    if _scripts_own(handler.callbacks, "on_evaluate"):
        return
    name = "eval_" + (args.metric_for_best_model or "loss").removeprefix("eval_")
    if name in ([f"eval_{key}_loss" for key in eval_dataset] if isinstance(eval_dataset, dict) else ["eval_loss"]):
        return

    def first_batch(rows: Rows) -> Rows:
        if isinstance(rows, dict):
            return {key: first_batch(part) for key, part in rows.items()}
        return data.mark_encoded(EncodedRows(islice(RowSource("", rows), args.eval_batch_size * args.world_size)))

    # `Trainer` would keep a loader with persistent workers for all later evaluations.
    with (
        keeping_random_state(),
        overriding(args, dataloader_persistent_workers=False),
        overriding(handler, callbacks=[]),
    ):
        names = {} if needs_all_rows else evaluate(first_batch(eval_dataset))
        names = names if name in names else evaluate(eval_dataset)
        if name not in names:
            handler.callbacks = loggers
            handler.call_event("on_log", args, state, TrainerControl(), logs=names)
    if name not in names:
        raise ValueError(
            f"metric_for_best_model={args.metric_for_best_model!r} is not among the evaluation's metrics, which are "
            f"{', '.join(sorted(names))}."
        )
