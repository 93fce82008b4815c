"""Results as tables of plain text, which the terminal and the Markdown report both show."""

import unicodedata
from collections.abc import Sequence

from ..data.errors import printable
from .results import Difference, Lead, Results, Share

Table = list[list[str]]
"""A header, and then rows. It is empty if there is nothing to show."""

NO_LABELS = "No response is labelled as better than another, so there is no accuracy."


def accuracy_table(results: Results, most_groups: int | None = None) -> Table:
    """A line for each model, and under it one for each of the `most_groups` largest groups."""
    table = [["Model", "Prompts", "Accuracy (95% interval)", "Top-1 (95% interval)", "Longer wins"]]
    for model, own in results["models"].items():
        if (overall := own["overall"]) is None:
            return []
        groups = own["groups"]
        shown = sorted(sorted(groups, key=lambda name: -groups[name]["prompts"])[:most_groups])
        for name, each in [(model, overall), *((f"- {name}", groups[name]) for name in shown)]:
            top1 = _with_interval(each["top1_accuracy"], each["top1_interval"])
            table.append([name, f"{each['prompts']:,}", _share(each), top1, f"{each['longer_accuracy']:.1%}"])
        if len(groups) > len(shown):
            table.append([f"and {len(groups) - len(shown):,} more groups", *[""] * 4])
    return table if results["has_rankings"] else [[*row[:3], row[4]] for row in table]


def rewardbench_table(results: Results) -> Table:
    """Each subset's score and their mean, in percent."""
    table: Table = []
    for model, own in results["models"].items():
        if (found := own["rewardbench2"]) is not None:
            table = table or [["RewardBench 2", "Score", *found["subsets"]]]
            table.append([model, *(_number(each, ".1%") for each in (found["score"], *found["subsets"].values()))])
    return table


def calibration_table(results: Results) -> Table:
    """The fit as it is, and at the best temperature."""
    table = [["Calibration", "Log loss", "ECE", "Best temperature", "Log loss there", "ECE there"]]
    for model, own in results["models"].items():
        if (found := own["calibration"]) is None:
            return []
        scaled = found["at_temperature"]
        there = ["-", "-"] if scaled is None else [f"{scaled['log_loss']:.3f}", f"{scaled['ece']:.3f}"]
        table.append(
            [model, f"{found['log_loss']:.3f}", f"{found['ece']:.3f}", _number(found["temperature"], ".3g"), *there]
        )
    return table


def length_table(results: Results) -> Table:
    """Accuracy by which response is the longer, and how score goes with length among the responses to a prompt."""
    table = [["Length bias", "Better is longer", "Better is shorter", "Correlation"]]
    for model, own in results["models"].items():
        found = own["length"]
        shares = map(_share, (found["better_is_longer"], found["better_is_shorter"]))
        table.append([model, *shares, _number(found["correlation_within_prompts"], "+.2f")])
    return table if has_labels(results) else [[row[0], row[3]] for row in table]


def best_of_n_table(results: Results) -> Table:
    """The expected best score at powers of two and at the largest N, and that pick's label. Plain pairs have none."""
    table: Table = []
    for model, own in results["models"].items():
        if len(curve := own["best_of_n"]) == 2 and has_labels(results) and curve[0]["label"] is None:
            return []
        points = [each for each in curve if each["n"].bit_count() == 1 or each is curve[-1]]
        table = table or [["Best of N", *(f"N={each['n']}" for each in points)]]
        table.append([model, *(f"{each['score']:.3f}" for each in points)])
        if curve[0]["label"] is not None:
            table.append(["- label of its pick", *(_number(each["label"], ".3f") for each in points)])
    return table


def group_lead_table(difference: Difference) -> Table:
    """One model's lead over another in each group."""
    rows = [[name, _lead(each), _p_value(each)] for name, each in difference["groups"].items()]
    return [["Group", "Difference (95% interval)", "p"], *rows] if rows else []


def verdict(difference: Difference) -> str:
    """A sentence on whether two models differ."""
    finding = "more than noise" if difference["significant"] else "within noise"
    names = f"{difference['model']} against {difference['baseline']}"
    return f"{names}: {_lead(difference)} points of accuracy, and p is {_p_value(difference)}. That is {finding}."


def has_labels(results: Results) -> bool:
    """Whether any response is labelled as better than another."""
    return any(own["overall"] for own in results["models"].values())


def for_terminal(table: Table) -> str:
    """The table with its columns aligned."""
    rows = [[one_line(cell) for cell in row] for row in table]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    padded = ((cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join("  ".join(row).rstrip() for row in padded)


def one_line(text: str) -> str:
    """Text that can neither break a table nor act on a terminal."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in text if not unicodedata.combining(each))


def _number(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def _with_interval(share: float, interval: Sequence[float]) -> str:
    return f"{share:.1%} ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})"


def _share(share: Share | None) -> str:
    return "-" if share is None else _with_interval(share["accuracy"], share["interval"])


def _lead(lead: Lead) -> str:
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * each for each in (lead["difference"], *lead["interval"])))


def _p_value(lead: Lead) -> str:
    return "below 0.0001" if lead["p_value"] < 1e-4 else f"{lead['p_value']:.2g}"
