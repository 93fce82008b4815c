"""Pictures of a run. Import it only if matplotlib is installed."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure  # Unlike pyplot, it chooses no backend and keeps no global state.
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..data.errors import printable
from ..evaluation.pictures import COLORS, label
from ..losses.preference import ABSENT
from ..random_state import keeping_random_state
from ..trainers.base import BaseTrainer
from ..trainers.components.episode_report import is_reward
from ..trainers.reward import RewardTrainer, scored_responses
from .drafts import replacing

logger = logging.getLogger(__name__)

# In the order of their panels. A run has only some of them.
_CURVES = (
    *("loss", "rating_loss", "kl", "accuracy", "margin", "perplexity", "rouge-l", "entropy", "completion_length"),
    *("tools/call_frequency", "tools/failure_frequency", "sampling/logprob_gap"),
    *("value_loss", "q_loss", "v_loss", "clip_fraction", "grad_norm", "learning_rate"),
)
_BLUE, _ORANGE = COLORS[:2]
_MANY_POINTS = 40


class LiveCurves(TrainerCallback):
    """Draws `curves.png` again at each checkpoint. A resumed run's logs begin with those of its checkpoint."""

    def __init__(self) -> None:
        self._has_warned = False

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Draw the logs so far, if there are any."""
        if not args.should_save or not state.log_history:
            return
        with keeping_random_state():
            file = Path(str(args.output_dir), "curves.png")
            self._has_warned |= not _draw(partial(curves, state.log_history), file, quiet=self._has_warned)


def draw_plots(trainer: BaseTrainer) -> list[Path]:
    """Draw the run into its folder, after its last evaluation, and return the files. Every process must call it."""
    scored = scored_responses(trainer) if isinstance(trainer, RewardTrainer) else None
    if not trainer.args.should_save:
        return []
    logs = trainer.state.log_history
    # The evaluation after training is on another scale.
    if scored is not None and getattr(trainer.args, "normalize_reward", False):
        logs = [*logs[:-1], {name: value for name, value in logs[-1].items() if name != "eval_margin"}]
    figures: dict[str, Callable[[], Figure]] = {"curves": partial(curves, logs)}
    if scored is not None:
        figures["scores"] = partial(score_distributions, *scored[:3])
        figures["score_by_length"] = partial(score_by_length, *scored)
    files = {Path(trainer.args.output_dir, f"{name}.png"): figure for name, figure in figures.items()}
    return [file for file, figure in files.items() if _draw(figure, file)]


def curves(logs: Sequence[Mapping[str, float]]) -> Figure:
    """A figure with a panel for each main metric in a trainer's logs, in training and in evaluation."""

    def series(key: str) -> np.ndarray:
        return np.array([(entry["step"], entry[key]) for entry in logs if key in entry], dtype=float).reshape(-1, 2).T

    logged = dict.fromkeys(key.removeprefix("eval_") for entry in logs for key in entry)
    names = [
        *sorted(filter(is_reward, logged) if "reward" in logged else ()),
        *(name for name in _CURVES if name in logged),
    ] or ["loss"]
    columns = min(len(names), 2 if len(names) == 4 else 3)
    rows = math.ceil(len(names) / columns)
    figure = Figure((4.2 * columns, 3 * rows), layout="constrained")
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, number)
        steps, values = series(name if series(name).size else f"train_{name}")  # A short run has only its mean.
        if len(steps) > _MANY_POINTS and name != "learning_rate":
            axes.plot(steps, values, color=_BLUE, alpha=0.25, linewidth=0.8)
            axes.plot(steps, _smoothed(values), color=_BLUE, label="training, smoothed")
        elif len(steps):
            axes.plot(steps, values, color=_BLUE, marker="." if len(steps) <= _MANY_POINTS else "", label="training")
        # An online trainer's evaluation loss is minus its reward, which has a panel of its own.
        if (held_out := series(f"eval_{name}")).size and not (name == "loss" and "reward" in names):
            axes.plot(*held_out, color=_ORANGE, marker="o", markersize=4, label="evaluation")
            axes.legend(frameon=False, fontsize="small")
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        label(axes, name, "step", "")
    return figure


def score_distributions(title: str, scores: Tensor, ranks: Tensor) -> Figure:
    """Histograms of the chosen and the rejected responses' scores, from [examples, K] each."""
    figure, finite = Figure((6.4, 4), layout="constrained"), scores[(ranks != ABSENT) & scores.isfinite()].numpy()
    axes, bins = figure.add_subplot(), np.histogram_bin_edges(finite, int(np.clip(len(finite) ** 0.5 * 1.5, 8, 50)))
    for name, color, chosen in _sides(scores, ranks):
        axes.hist(scores[chosen].numpy(), list(bins), color=color, alpha=0.55, label=f"{name} ({int(chosen.sum()):,})")
    axes.legend()
    axes.locator_params(axis="y", integer=True)
    label(axes, f"Scores of {title}", "score", "responses")
    return figure


def score_by_length(title: str, scores: Tensor, ranks: Tensor, lengths: Tensor) -> Figure:
    """Each response's score against its row's tokens, with the correlation that shows a bias for length."""
    figure, shown = Figure((6.4, 4), layout="constrained"), (ranks != ABSENT) & scores.isfinite()
    axes, alpha = figure.add_subplot(), 0.6 if shown.sum() < 1000 else 0.25
    for name, color, chosen in _sides(scores, ranks):
        axes.scatter(lengths[chosen], scores[chosen], s=14, color=color, alpha=alpha, linewidths=0, label=name)
    x, y = lengths[shown].double().numpy(), scores[shown].double().numpy()
    correlation = f", r = {np.corrcoef(x, y)[0, 1]:.2f}" if len(x) > 1 and x.std() and y.std() else ""
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    axes.locator_params(axis="x", integer=True)
    label(axes, f"Score and length of {title}{correlation}", "tokens in prompt and response", "score")
    return figure


def _draw(figure: Callable[[], Figure], file: Path, quiet: bool = False) -> bool:
    """Draw the figure into `file`, and return whether that worked."""
    try:
        with replacing(file) as draft:
            figure().savefig(draft, dpi=120)
    except Exception as error:  # No picture is worth a run.
        if not quiet:
            logger.warning(printable(f"{file} could not be drawn, and the run goes on without it: {error}"))
        return False
    return True


def _sides(scores: Tensor, ranks: Tensor) -> list[tuple[str, str, Tensor]]:
    """Of ranked responses, the best count as chosen and all others as rejected."""
    return [("chosen", _BLUE, (ranks == 0) & scores.isfinite()), ("rejected", _ORANGE, (ranks > 0) & scores.isfinite())]


def _smoothed(values: np.ndarray) -> np.ndarray:
    """The mean over a centred window of a twentieth of the run."""
    window, is_finite = np.ones(len(values) // 40 * 2 + 3), np.isfinite(values)
    counts = np.convolve(is_finite, window, "same")
    return np.convolve(np.where(is_finite, values, 0), window, "same") / np.where(counts, counts, np.nan)
