"""An evaluation's outcome, for Python, for the terminal and as files."""

import json
import logging
from collections.abc import Mapping
from importlib.util import find_spec
from os import PathLike
from pathlib import Path

from ..errors import naming_failed_write
from ..metrics.output_files import as_json, json_line
from . import tables
from .examples import Examples
from .markdown import report_text
from .mistakes import find_mistakes
from .results import Scored, measure

logger = logging.getLogger(__name__)

_GROUPS_IN_A_TERMINAL = 12
_PICTURES = ("accuracy", "reliability", "score_by_length", "best_of_n")


class RewardReport:
    """The result of `evaluate_rewards`. Print it to see the summary tables.

    Attributes:
        results: Every metric, as a dict with the content of `results.json`.
        mistakes: The rows that each model gets wrong, the most confident first, as in `mistakes.jsonl`.
        scores: For each model, each row's scores in the order of its responses. A row that is left out has none.
    """

    def __init__(self, examples: Examples, models: Mapping[str, Scored]) -> None:
        self._examples, self._models = examples, models
        self._mistakes = {name: find_mistakes(examples, each.scores, name) for name, each in models.items()}
        self.results = measure(examples, models)
        self.mistakes = [mistake.as_row() for own in self._mistakes.values() for mistake in own]
        self.scores = {name: [row.tolist() for row in examples.by_row(each.scores)] for name, each in models.items()}
        for own in self.scores.values():
            for index in examples.skipped:
                own.insert(index, [])
        found = next(iter(self.results["models"].values()))["rewardbench2"]
        if found and None in found["subsets"].values():
            logger.warning(
                "RewardBench 2's score leaves out Ties, since no question has both its rows, with the ids ref:N and "
                "tied:N."
            )

    def __str__(self) -> str:
        others = (tables.rewardbench_table, tables.calibration_table, tables.length_table, tables.best_of_n_table)
        shown = [tables.accuracy_table(self.results, _GROUPS_IN_A_TERMINAL), *(each(self.results) for each in others)]
        verdicts = "\n".join(tables.one_line(tables.verdict(each)) for each in self.results["differences"])
        remark = verdicts if tables.has_labels(self.results) else tables.NO_LABELS
        return "\n\n".join(filter(None, [*map(tables.for_terminal, shown), remark]))

    def save(self, output_dir: str | PathLike[str]) -> None:
        """Write `results.json`, `mistakes.jsonl` and `report.md`, with its pictures if matplotlib is installed."""
        folder = Path(output_dir)

        def write(name: str, text: str) -> None:
            (folder / name).write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")

        with naming_failed_write(folder):
            folder.mkdir(parents=True, exist_ok=True)
            write("results.json", json.dumps(self.results, indent=2, ensure_ascii=False) + "\n")
            write("mistakes.jsonl", "".join(json_line(row, default=as_json) for row in self.mistakes))
            write("report.md", report_text(self.results, self._mistakes, self._draw(folder)))

    def _draw(self, folder: Path) -> list[str]:
        for name in _PICTURES:  # An earlier report may have had more.
            (folder / f"{name}.png").unlink(missing_ok=True)
        if find_spec("matplotlib") is None:
            logger.warning('Pictures need matplotlib, so the report has none. Install "hf-rlhf-trainers[plots]".')
            return []
        from .pictures import draw

        figures = draw(self.results, self._examples, self._models)
        for name, figure in figures.items():
            figure.savefig(folder / f"{name}.png", dpi=120)
        return list(figures)
