"""`check_data`: a dataset through the trainers' own processors, with a model's config and tokenizer alone."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..checkpoints.folder import SavedFolder
from ..data.branches import split_branches
from ..data.chat.templates import adopt_template, template_tokens
from ..data.collators import PairwiseDataCollator
from ..data.columns import ColumnMapping
from ..data.fields import Row
from ..data.holding_out import hold_out
from ..data.options import DataOptions, check_choice, check_max_length
from ..data.preprocess import Preprocessor
from ..data.processors.base import Limits, RowProcessor
from ..data.processors.distillation import DistillationProcessor
from ..data.processors.feedback import LABEL_COLUMN, FeedbackProcessor
from ..data.processors.preference import PreferenceProcessor, TrainingPreferenceProcessor
from ..data.processors.prompt import PromptProcessor
from ..data.processors.ratings import RatingOptions, RatingsProcessor, attribute_names, check_columns, find_attributes
from ..data.processors.reward import RewardProcessor, ScoringProcessor, TrainingRewardProcessor
from ..data.processors.sft import ILQLProcessor, SFTProcessor
from ..data.rows import Rows, RowSource
from ..data.sources import open_source
from ..introspection import is_encoder_decoder, row_limits
from ..models.attributes import Attributes
from ..models.loading import load_skeleton
from ..models.tokenizers import load_tokenizer
from ..packing.packed_batch import PackedBatch
from ..trainers.arguments import OnlineArguments
from .marking import marked
from .report import DataReport, RatingCount, SourceCount
from .survey import Survey

TASKS = ("sft", "reward", "dpo", "kto", "grpo", "ppo", "ilql", "distill", "predict", "score")
_FINE_TUNING = ("sft", "ilql", "predict")
_SAMPLING = ("grpo", "ppo", "distill")
_INFERENCE = ("predict", "score")


def check_data(
    task: str,
    model: str | os.PathLike[str],
    data: Rows | str | os.PathLike[str] | Sequence[object],
    eval_data: Rows | str | os.PathLike[str] | Sequence[object] | None = None,
    *,
    columns: str | Mapping[str, str] | None = None,
    max_length: int | None = None,
    max_length_strategy: str = "truncate",
    train_on: str = "answers",
    chat_template_path: str | None = None,
    data_encoding: str | None = None,
    batch_size: int = 8,
    show: int = 3,
    max_completion_length: int | None = None,
    eval_split: float | None = None,
    seed: int = 42,
    lmbda: float | None = None,
    attributes: Sequence[str] | str | None = None,
    weight_column: str | None = None,
) -> DataReport:
    """Read and tokenise `data` as a trainer would, and return a `DataReport` with its figures, warnings and errors.

    No weights are loaded, and a bad row is listed in the report instead of raising an error. The options from
    `columns` to `data_encoding` mean the same as the training arguments with those names.

    Args:
        task: The command that will get the data: a training command such as `sft`, or `predict` or `score`.
        model: The model's name or folder. Only its tokenizer and config are read.
        data: Anything that a trainer takes as one dataset, such as a list of sources. A stream is read to its end.
        eval_data: Evaluation data, which is checked too and searched for the prompts of `data`.
        batch_size: The batch size for the estimate of how many tokens the fast path saves.
        show: How many rows to show with their trained tokens marked.
        max_completion_length: For `grpo`, `ppo` and `distill`, the tokens of `max_length` that are kept for the
            answer. The default is that of the trainers.
        eval_split: The share or number of rows to hold out and check as evaluation data, instead of `eval_data`.
        seed: The seed that picks held-out and sampled rows. Pass the trainer's `data_seed`, or else its `seed`.
        lmbda: For `distill`, the share of rows whose answer the student samples. By default, those without an answer.
        attributes: For `reward`, the ratings to learn. By default the model's, or else the data's.
        weight_column: For `reward`, the column with each row's weight.

    Raises:
        DataError: If a dataset cannot be opened at all.
    """
    check_choice("task", task, TASKS)
    check_max_length(max_length)
    if batch_size < 1 or show < 0:
        raise ValueError(f"batch_size must be 1 or more and show 0 or more; got {batch_size} and {show}.")
    if lmbda is not None and (task != "distill" or not 0 <= lmbda <= 1):
        raise ValueError("lmbda is for distill, and must be between 0 and 1.")
    if (attributes or weight_column) and task != "reward":
        raise ValueError(f"attributes and weight_column apply only to the task reward, not to {task}.")
    reads_text = task == "distill" and lmbda != 1
    if train_on != "answers" and task not in _FINE_TUNING and not reads_text:
        raise ValueError(f"train_on applies only to fine-tuning on given answers, not to {task}.")
    if max_completion_length is not None and (task not in _SAMPLING or max_completion_length < 1):
        raise ValueError("max_completion_length is for grpo, ppo and distill, and must be 1 or more.")
    options = DataOptions(
        ColumnMapping.parse(columns, [LABEL_COLUMN] * (task == "kto")),
        data_encoding,
        max_length_strategy=max_length_strategy,
        train_on=train_on,
        seed=seed,
    )
    source = open_source(data, "data", options)
    eval_source = None if eval_data is None else open_source(eval_data, "eval_data", options)
    if eval_split:
        if eval_data is not None:
            raise ValueError("eval_split takes the evaluation rows from data, so pass no eval_data.")
        source, eval_source = hold_out(source, eval_split, options)

    skeleton, tokenizer = load_skeleton(model), load_tokenizer(os.fspath(model))
    if tokenizer is None:
        raise ValueError(f"{model} holds no tokenizer.")
    if chat_template_path is not None:
        adopt_template(tokenizer, chat_template_path)
    limits = row_limits(skeleton, tokenizer, max_length)
    if limits.embeddings and max(template_tokens(tokenizer).values(), default=0) >= limits.embeddings:
        limits = replace(limits, embeddings=len(tokenizer))  # As a trainer would resize them.
    encoder_decoder = is_encoder_decoder(skeleton)
    room = max_completion_length or OnlineArguments.max_completion_length
    if task in _SAMPLING and not (reads_text or encoder_decoder):
        limits = limits.leaving(room)

    ratings = None
    if task == "reward":
        ratings = _rating_options(model, source, options.columns, attribute_names(attributes), weight_column)

    def survey(source: RowSource, training: bool, show: int) -> Survey:
        processor = _processor(task, tokenizer, limits, encoder_decoder, training, train_on)
        if ratings is not None:
            processor = RatingsProcessor(tokenizer, limits, ratings, training)
        if reads_text:
            text = SFTProcessor(tokenizer, limits, encoder_decoder=encoder_decoder, train_on=train_on)
            processor = DistillationProcessor(text, lmbda, room)
        return Survey(source, Preprocessor(processor, options, keep_every_row=task in _INFERENCE), show)

    surveyed = survey(source, training=task not in _INFERENCE, show=show)
    return _report(surveyed, batch_size, None if eval_source is None else survey(eval_source, training=False, show=0))


def _rating_options(
    model: str | os.PathLike[str], source: RowSource, columns: ColumnMapping, names: Sequence[str], weight: str | None
) -> RatingOptions | None:
    """What `RewardTrainer` would read besides the responses, if anything."""
    check_columns(source, columns, names, weight)
    own = Attributes.of_folder(SavedFolder(model))
    chosen = Attributes.choose(names or (() if own else find_attributes(source, columns)), None, own)
    if chosen is None:
        return RatingOptions(weight_column=weight) if weight else None
    return RatingOptions(chosen.names, chosen.weights, weight)


def _processor(
    task: str, tokenizer: PreTrainedTokenizerBase, limits: Limits, encoder_decoder: bool, training: bool, train_on: str
) -> RowProcessor:
    if task in _FINE_TUNING:
        sft_class = ILQLProcessor if task == "ilql" else SFTProcessor
        return sft_class(tokenizer, limits, encoder_decoder=encoder_decoder, training=training, train_on=train_on)
    classes: dict[str, type[RowProcessor]] = {
        "reward": TrainingRewardProcessor if training else RewardProcessor,
        "dpo": TrainingPreferenceProcessor if training else PreferenceProcessor,
        "kto": FeedbackProcessor,
        "score": ScoringProcessor,
    }
    return classes.get(task, PromptProcessor)(tokenizer, limits, encoder_decoder)


def _report(survey: Survey, batch_size: int, evaluation: Survey | None = None) -> DataReport:
    stats, lengths, source = survey.stats, np.asarray(survey.lengths), survey.source
    processor, keep_every_row = survey.preprocessor.processor, survey.preprocessor.keep_every_row
    max_length, duplicates = processor.limits.max_length, survey.duplicates.tolist()
    in_eval = [] if evaluation is None else survey.prompts_also_in(evaluation).tolist()
    findings = {
        "have a better and a worse response that are identical": survey.identical_pairs,
        "have an empty answer": survey.empty_answers,
        "repeat an earlier row": duplicates,
        "have a prompt that is also in the evaluation data": in_eval,
    }
    warnings = stats.findings(max_length, keep_every_row) + [
        f"{len(indices)} of {stats.rows} rows {phrase}, first {', '.join(map(source.row_name, indices[:3]))}"
        for phrase, indices in findings.items()
        if indices
    ]
    dropped = 0 if keep_every_row else stats.drop_reasons.total()
    percentiles = (0, 50, 90, 99, 100) if len(lengths) else ()
    return DataReport(
        name=source.name,
        sources=[
            SourceCount(part.name, each.rows, each.usable_rows, part.weight)
            for part, each in zip(source.parts, survey.part_stats, strict=True)
        ],
        layouts=dict(survey.formats),
        unread_columns=list(survey.unread_columns),
        rows=stats.rows,
        usable_rows=(usable := stats.rows - stats.bad_rows - dropped),
        dropped_rows=dropped,
        bad_rows=stats.bad_rows,
        lengths={share: int(np.percentile(lengths, share, method="nearest")) for share in percentiles},
        max_length=max_length,
        overlong_rows=int((lengths > max_length).sum()) if max_length else 0,
        cut_tokens=stats.cut_tokens,
        identical_pairs=len(survey.identical_pairs),
        empty_answers=len(survey.empty_answers),
        duplicates=len(duplicates),
        prompts_in_eval=None if evaluation is None else len(in_eval),
        longer_is_chosen=survey.longer_wins / survey.comparisons if survey.comparisons else None,
        saved_share=_saved_share(survey.sample, processor, batch_size),
        batch_size=batch_size,
        warnings=warnings,
        errors=_errors(survey) or ([] if usable else ["no row is left to use"]),
        examples={source.row_name(index): marked(row, processor) for index, row in survey.first_rows.items()},
        evaluation=None if evaluation is None else _report(evaluation, batch_size),
        ratings={name: RatingCount.of(values) for name, values in survey.ratings.items()},
    )


def _saved_share(rows: list[Row], processor: RowProcessor, batch_size: int) -> float | None:
    if not rows or processor.encoder_decoder or isinstance(processor, PromptProcessor):
        return None
    distinct = padded = 0
    for start in range(0, len(rows), batch_size):
        batch = PairwiseDataCollator()(
            [each for row in rows[start : start + batch_size] for each in split_branches(row)]
        )
        distinct += PackedBatch(batch["input_ids"], batch["attention_mask"]).input_ids.numel()
        padded += batch["input_ids"].numel()
    return 1 - distinct / padded


def _errors(survey: Survey) -> list[str]:
    stats = survey.stats
    places: dict[str, list[str]] = {}
    for index, error in stats.errors.items():
        places.setdefault(error, []).append(survey.source.row_name(index))
    errors = [f"{', '.join(rows)}: {error}" for error, rows in places.items()]
    if unlisted := stats.bad_rows - len(stats.errors):
        errors.append(f"and {unlisted:,} more bad rows")
    return errors
