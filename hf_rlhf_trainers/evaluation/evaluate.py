"""From scorers and a dataset to a report."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from torch import nn

from ..data.columns import ColumnMapping
from ..data.options import DataOptions
from ..data.rows import RowSource
from ..data.sources import open_source
from ..models.scorer import RewardScorer, saved_attribute_weights
from .examples import Examples
from .report import RewardReport
from .results import Scored
from .scoring import Inputs, Scorer, prepare, score

Source = Scorer | str | os.PathLike[str]


def evaluate_rewards(
    scorer: Source | Sequence[Source] | Mapping[str, Source],
    data: object,
    *,
    group_by: str | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    columns: str | Mapping[str, str] | None = None,
    data_encoding: str | None = None,
    **scorer_options: Any,
) -> RewardReport:
    """Judge reward models: accuracy, calibration, length bias, mistakes, best-of-N, and how they differ.

    Every row and every model is checked before scoring starts, so a mistake in either shows early.

    Args:
        scorer: A `RewardScorer`, a model's folder or name, or a function from a list of texts or conversations to
            their scores. To compare several, a list of them, or a dict by name.
        data: Preference pairs, ranked responses, RewardBench 2 rows or several samples for each prompt. It may be a
            dataset, a list of rows, or anything else that a trainer takes as data.
        group_by: The name of a column. The accuracy is also reported for each of its values.
        output_dir: A folder to save the report in, as `RewardReport.save` does.
        columns: Maps the standard column names to those in your data, as in `prompt=question`.
        data_encoding: The encoding of files that are not Unicode.
        **scorer_options: Keywords for `RewardScorer.from_pretrained`, used for each model that is given by name.
    """
    sources = _by_name(scorer)
    if scorer_options and not any(isinstance(each, str | os.PathLike) for each in sources.values()):
        raise ValueError(
            f"{min(scorer_options)} is not an option of evaluate_rewards. The options of RewardScorer apply only to "
            "models that are given by name."
        )
    check_writable(output_dir)
    options = DataOptions(ColumnMapping.parse(columns), data_encoding)
    rows = data if isinstance(data, RowSource) else open_source(data, "data", options)
    examples = Examples(
        rows, options, group_by, [_attribute_weights(each, scorer_options) for each in sources.values()]
    )
    prepared: dict[str, Inputs] = {}

    def loaded(name: str) -> Scorer:
        if isinstance(source := sources[name], str | os.PathLike):
            with _without_notices() if name in prepared else nullcontext():  # Its first load gave them.
                return RewardScorer.from_pretrained(os.fspath(source), **scorer_options)
        return source

    def scored(name: str, scorer: Scorer, inputs: Inputs | None = None) -> Scored:
        inputs = inputs or prepare(scorer, examples, name)
        return Scored(score(scorer, inputs, examples, name), inputs.lengths, inputs.unit, inputs.notes)

    # The later models load twice, so that none can fail after another's work, and only one is in memory at a time.
    prepared |= {name: prepare(loaded(name), examples, name) for name in list(sources)[1:]}
    report = RewardReport(examples, {name: scored(name, loaded(name), prepared.pop(name, None)) for name in sources})
    if output_dir is not None:
        report.save(output_dir)
    return report


def check_writable(output_dir: str | os.PathLike[str] | None) -> None:
    """Raise if `output_dir` is given and cannot be written to."""
    if output_dir is not None:
        folder = Path(output_dir).absolute()
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise ValueError(f"output_dir {output_dir} cannot be written: {existing} is a file, or is read-only.")


def _attribute_weights(source: Source, scorer_options: Mapping[str, object]) -> Mapping[str, float]:
    if isinstance(source, str | os.PathLike):
        return saved_attribute_weights(os.fspath(source), **scorer_options)
    return source.attribute_weights if isinstance(source, RewardScorer) else {}


@contextmanager
def _without_notices() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)


def _by_name(scorers: Source | Sequence[Source] | Mapping[str, Source]) -> dict[str, Source]:
    if isinstance(scorers, Mapping):
        named = {str(name): each for name, each in scorers.items()}
    else:
        named = {}
        for each in scorers if isinstance(scorers, Sequence) and not isinstance(scorers, str) else [scorers]:
            name = _name(each)
            named[f"{name} ({len(named) + 1})" if name in named else name] = each
    if not named:
        raise ValueError("There is no model to evaluate.")
    for each in named.values():
        if isinstance(each, nn.Module) or not (callable(each) or isinstance(each, str | os.PathLike)):
            raise TypeError(
                f"Expected a RewardScorer(model, tokenizer), a model's name or a function; got {type(each).__name__}."
            )
    return named


def _name(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    model_name = getattr(getattr(source, "model", None), "name_or_path", None)
    return model_name or getattr(source, "__name__", "model")
