"""Finding out before the first step whether evaluation gives the `metric_for_best_model`."""

from collections.abc import Callable, Collection, Iterable
from itertools import islice

from transformers import TrainerCallback, TrainingArguments

from ...data.preprocess import EncodedRows
from ...data.rows import Rows, RowSource
from ...forward.hooks import overriding
from ...random_state import keeping_random_state
from .pipeline import DataPipeline


def may_add_metrics(callbacks: Iterable[TrainerCallback]) -> bool:
    """Whether a script's own callback gets to see an evaluation's metrics, and so may add to them."""
    hooks = (getattr(type(each), name, None) for each in callbacks for name in ("on_evaluate", "on_log"))
    return any(hook is not None and not hook.__module__.startswith("transformers.") for hook in hooks)


def check_best_metric(
    args: TrainingArguments,
    data: DataPipeline,
    eval_dataset: Rows,
    evaluate: Callable[..., Collection[str]],
    needs_all_rows: bool,
) -> None:
    """Raise unless `evaluate` gives that metric: for one batch of each set or, failing that, for all rows."""
    name = "eval_" + (args.metric_for_best_model or "loss").removeprefix("eval_")
    if name in ([f"eval_{key}_loss" for key in eval_dataset] if isinstance(eval_dataset, dict) else ["eval_loss"]):
        return

    def first_batch(rows: Rows) -> Rows:
        if isinstance(rows, dict):
            return {key: first_batch(part) for key, part in rows.items()}
        return data.mark_encoded(EncodedRows(islice(RowSource("", rows), args.eval_batch_size * args.world_size)))

    # `Trainer` would keep a loader with persistent workers for all later evaluations.
    with keeping_random_state(), overriding(args, dataloader_persistent_workers=False):
        names = () if needs_all_rows else evaluate(first_batch(eval_dataset))
        names = names if name in names else evaluate(eval_dataset)
    if name not in names:
        raise ValueError(
            f"metric_for_best_model={args.metric_for_best_model!r} is not among the evaluation's metrics, which are "
            f"{', '.join(sorted(names))}."
        )
