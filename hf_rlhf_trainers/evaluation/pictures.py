"""The report's pictures. Import it only if matplotlib is installed."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure  # Unlike pyplot, it chooses no backend and keeps no global state.
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ticker import PercentFormatter

from . import tables
from .examples import Examples
from .results import Results, Scored, within_prompts

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Distinct under common colour blindness.
_GREY = "#666666"
_MOST_GROUPS = 30
_MOST_POINTS = 4000
_LONGEST_NAME = 36


def draw(results: Results, examples: Examples, models: Mapping[str, Scored]) -> dict[str, Figure]:
    """The pictures that these results have, by name."""
    figures = {"score_by_length": _score_by_length(results, examples, models)}
    if tables.has_labels(results):
        figures |= {"accuracy": _accuracy(results), "reliability": _reliability(results)}
    return figures | ({"best_of_n": _best_of_n(results)} if tables.best_of_n_table(results) else {})


def label(axes: Axes, title: str, x: str, y: str) -> None:
    """Name a panel and its axes, and give it the style of all our pictures."""
    axes.set_title(title, parse_math=False)  # It may hold a name of the user's.
    axes.set(xlabel=x, ylabel=y, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _accuracy(results: Results) -> Figure:
    models = results["models"]
    groups = next(iter(models.values()))["groups"]
    shown = sorted(sorted(groups, key=lambda name: -groups[name]["prompts"])[:_MOST_GROUPS])
    lines = np.arange(len(shown) + 1)
    figure = Figure((7.2, 1.5 + 0.1 * len(models) + len(lines) * (0.2 + 0.12 * len(models))), layout="constrained")
    axes, handles = figure.add_subplot(), []
    for number, own in enumerate(models.values()):
        found = [each for each in (own["overall"], *map(own["groups"].get, shown)) if each]
        y, color = lines + 0.7 * ((number + 0.5) / len(models) - 0.5), COLORS[number % len(COLORS)]
        axes.hlines(y, *np.array([each["interval"] for each in found]).T, color=color)
        handles += axes.plot([each["accuracy"] for each in found], y, "o", color=color)
        baseline = axes.plot([each["longer_accuracy"] for each in found], y, "x", color=_GREY)
    axes.axvline(0.5, color=_GREY, linewidth=0.8, linestyle=":")
    names = [_drawable(name, f"group {list(groups).index(name) + 1}") for name in shown]
    axes.set_yticks(lines, ["all", *('"all"' if name == "all" else name for name in names)], parse_math=False)
    axes.get_yticklabels()[0].set_fontweight("bold")
    axes.set_ylim(len(lines) - 0.5, -0.5)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    labels = [*(f" {name}" for name in _names(results)), "longer wins"]  # A legend hides what starts with "_".
    legend = figure.legend([*handles, *baseline], labels, loc="outside lower center", ncols=2, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    label(axes, "Accuracy, with 95% intervals", "", "")
    return figure


def _reliability(results: Results) -> Figure:
    figure, panels = _panels(results, 1)
    for (axes,), name, own in zip(panels, _names(results), results["models"].values(), strict=True):
        axes.plot([0.5, 1], [0.5, 1], color=_GREY, linewidth=0.8, linestyle=":", label="calibrated")
        found = own["calibration"]
        fits = {"as scored": found, "at the best temperature": found and found["at_temperature"]}
        for (title, fit), color in zip(fits.items(), COLORS, strict=False):
            if fit:
                x, y, counts = np.array([(b["confidence"], b["accuracy"], b["comparisons"]) for b in fit["bins"]]).T
                axes.plot(x, y, color=color, linewidth=1, label=f"{title}, ECE {fit['ece']:.3f}")
                axes.scatter(x, y, 6 + 400 * counts / counts.sum(), color=color, alpha=0.7, linewidths=0)
        axes.set(xlim=(0.47, 1.03), ylim=(-0.05, 1.05))
        axes.legend(frameon=False, fontsize="small", loc="best")
        label(axes, name, "confidence (a dot's area shows its comparisons)", "accuracy")
    return figure


def _score_by_length(results: Results, examples: Examples, models: Mapping[str, Scored]) -> Figure:
    figure, panels = _panels(results, 2)
    for (whole, within), name, (model, scored) in zip(panels, _names(results), models.items(), strict=True):
        found, values = results["models"][model]["length"], (scored.lengths, scored.scores)
        _scatter(whole, *values, found["correlation"])
        label(whole, name, f"{scored.unit} in prompt and response", "score")
        lengths, scores = (within_prompts(examples, each) for each in values)
        _scatter(within, lengths, scores, found["correlation_within_prompts"])
        label(within, "Among the responses to a prompt", f"{scored.unit} above their mean", "score above their mean")
    return figure


def _scatter(axes: Axes, lengths: np.ndarray, scores: np.ndarray, correlation: float | None) -> None:
    shown = np.random.default_rng(0).permutation(len(scores))[:_MOST_POINTS]
    axes.scatter(lengths[shown], scores[shown], 10, COLORS[0], alpha=0.6 if len(shown) < 1000 else 0.2, linewidths=0)
    if correlation is not None:
        ends = np.array([lengths.min(), lengths.max()])
        line = scores.mean() + correlation * scores.std() / lengths.std() * (ends - lengths.mean())
        axes.plot(ends, line, color=COLORS[1], label=f"r = {correlation:+.2f}")
        axes.legend(loc="upper right")


def _best_of_n(results: Results) -> Figure:
    has_labels = all(own["best_of_n"][0]["label"] is not None for own in results["models"].values())
    figure, panels = _panels(results, 1 + has_labels)
    for own_panels, name, own in zip(panels, _names(results), results["models"].values(), strict=True):
        n, *curves = zip(*((each["n"], each["score"], each["label"]) for each in own["best_of_n"]), strict=True)
        titles = [(name, "expected best score"), ("What the data says of its picks", "expected label")]
        for axes, curve, (title, y), color in zip(own_panels, curves, titles, COLORS, strict=False):
            axes.plot(n, curve, color=color, marker="o" if len(n) <= 32 else "", markersize=4)
            axes.locator_params(axis="x", integer=True)
            label(axes, title, "N", y)
    return figure


def _panels(results: Results, each: int) -> tuple[Figure, list[list[Axes]]]:
    """A figure with `each` panels for every model, two to a line."""
    count = each * len(results["models"])
    rows, columns = -(-count // 2), min(count, 2)
    figure = Figure((4.8 * columns, 3.6 * rows), layout="constrained")
    panels = [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
    return figure, [panels[start : start + each] for start in range(0, count, each)]


def _names(results: Results) -> list[str]:
    return [_drawable(name, f"model {number}") for number, name in enumerate(results["models"], 1)]


def _drawable(name: str, otherwise: str) -> str:
    """A name that fits, or `otherwise` if the font would draw boxes for it."""
    name, font = tables.one_line(name), get_font(findfont(FontProperties()))
    if len(name) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME // 3]}…{name[-2 * _LONGEST_NAME // 3 :]}"
    return name if all(font.get_char_index(ord(each)) for each in name) else otherwise
