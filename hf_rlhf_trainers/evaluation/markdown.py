"""The text of `report.md`. Whatever came from the user is escaped or fenced, so that it stays text."""

import json
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence

from ..data.errors import printable
from ..data.fields import texts_in
from . import tables
from .examples import Part
from .mistakes import Mistake
from .results import Results

_SHOWN_MISTAKES = 10
_SHOWN_CHARACTERS = 1200
# An underscore within a word is no markup. The last three would start a link.
_MARKUP = re.compile(r"[\\`*\[\]<>|&#~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)

_ACCURACY = (
    "Accuracy is the share of comparisons in which the better response scores strictly higher. Top-1, for rankings, "
    "is the share of rows in which a best response scores highest. The intervals allow for several comparisons "
    'sharing a prompt. A model that does not beat "longer wins" may have learnt only length.'
)
_REWARDBENCH = (
    "A subset's score is its top-1 accuracy, except for Ties, which has its own formula. The overall score is the mean "
    "over the subsets in the data. It is comparable with published scores only if all six subsets are complete."
)
_CALIBRATION = (
    "The model's confidence in its pick is the sigmoid of the gap between two scores. ECE is the mean distance between "
    "confidence and accuracy, and a coin has a log loss of 0.693. Dividing the scores by the best temperature gives "
    "the least log loss on these rows: above 1, the model is too sure of itself."
)
_LENGTH = (
    "A model that favours length is right more often where the better response is the longer. The correlation is that "
    "of score and length among the responses to one prompt."
)
_BEST_OF_N = (
    "The expected score of the best of N responses, over all subsets of each prompt's responses. It rises under any "
    "model, so it shows how much there is to pick from, and not that the picks are good. Each model has its own scale. "
    "Where the data has scores or ratings, the label of its pick is the data's score for the chosen response."
)
_DIFFERENCES = (
    "The models are compared on the same comparisons, prompt by prompt. A difference is more than noise if p is below "
    "0.05, divided by the number of pairs of models. Among many groups, some have a small p by chance."
)


def report_text(results: Results, mistakes: Mapping[str, Sequence[Mistake]], pictures: Collection[str]) -> str:
    """The whole report. `pictures` are the names of those that were drawn."""

    def section(title: str, table: tables.Table, explanation: str, picture: str = "") -> list[str]:
        drawn = [f"![{title}]({picture}.png)"] if picture in pictures else []
        return [f"## {title}", _table(table), explanation, *drawn] if table else []

    grouping = "" if results["group_by"] is None else f", by {_escaped(results['group_by'])}"
    blocks = ["# Reward model report", f"{results['rows']:,} rows of {_escaped(results['data'])}{grouping}."]
    blocks += [_escaped(f"In the data, {note}.") for note in results["notes"]]
    blocks += [_escaped(f"For {name}, {note}.") for name, own in results["models"].items() for note in own["notes"]]
    blocks += [] if tables.has_labels(results) else [tables.NO_LABELS]
    blocks += section("Accuracy", tables.accuracy_table(results), _ACCURACY, "accuracy")
    blocks += section("RewardBench 2", tables.rewardbench_table(results), _REWARDBENCH)
    blocks += ["## Differences between models", _DIFFERENCES] if results["differences"] else []
    for difference in results["differences"]:
        blocks += [_escaped(f"Model {tables.verdict(difference)}"), _table(tables.group_lead_table(difference))]
    blocks += section("Calibration", tables.calibration_table(results), _CALIBRATION, "reliability")
    blocks += section("Length bias", tables.length_table(results), _LENGTH, "score_by_length")
    blocks += section("Best of N", tables.best_of_n_table(results), _BEST_OF_N, "best_of_n")
    for model, own in mistakes.items():
        blocks += _mistakes(model, own) if own else []
    return "\n\n".join(filter(None, blocks)) + "\n"


def _mistakes(model: str, mistakes: Sequence[Mistake]) -> Iterator[str]:
    yield f"## The most confident mistakes of {_escaped(model)}"
    yield (
        f"Rows with a mistake: {len(mistakes):,}. All are in `mistakes.jsonl`, with their whole texts. On training "
        "data, these are the labels to look at again."
    )
    for number, mistake in enumerate(mistakes[:_SHOWN_MISTAKES], 1):
        example = mistake.example
        yield f"### {number}. {_escaped(example.place)}: {mistake.confidence:.1%} sure"
        if example.prompt:
            yield from ("Prompt:", _fenced(_text(example.prompt)))
        yield from (f"Chosen, scored {mistake.chosen_score:.3f}:", _fenced(_text(mistake.chosen)))
        yield f"Rejected, scored {mistake.rejected_score:.3f}:"
        yield _fenced(_text(mistake.rejected))
        if others := getattr(example.record, "other_columns", None):
            yield from ("Other columns:", _fenced("\n".join(f"{name}: {value}" for name, value in others.items())))


def _text(part: Part) -> str:
    if isinstance(part, str):
        return part
    turns = (
        f"{turn['role']}: {' '.join(texts_in([value for key, value in turn.items() if key != 'role']))}"
        for turn in part
        if isinstance(turn, dict)
    )
    return "\n".join(turns) or json.dumps(part)


def _fenced(text: str) -> str:
    if (hidden := len(text) - _SHOWN_CHARACTERS) > 100:
        half = _SHOWN_CHARACTERS // 2
        text = f"{text[:half]}\n[{hidden:,} more characters]\n{text[-half:]}"
    lines = printable(text).strip("\n").split("\n")
    text = "\n".join(textwrap.fill(line, 110, break_on_hyphens=False) for line in lines)  # A viewer would not wrap it.
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _escaped(text: str) -> str:
    """Character references, unlike backslashes, mean the same in every kind of Markdown and inside a table."""
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", tables.one_line(text))


def _table(table: tables.Table) -> str:
    rows = [[_escaped(cell) for cell in row] for row in table]
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]) if rows else ""
