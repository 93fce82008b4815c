"""Encoded rows as text, with the tokens that matter marked."""

from itertools import groupby

from transformers import PreTrainedTokenizerBase

from ..data.branches import RESPONSES_BRANCH_LENGTHS, cut, split_branches
from ..data.collators import SFTDataCollator
from ..data.errors import printable
from ..data.fields import Row
from ..data.processors.base import RowProcessor
from ..data.processors.distillation import DistillationProcessor
from ..data.processors.feedback import LABEL_COLUMN
from ..data.processors.preference import PreferenceProcessor
from ..data.processors.prompt import PromptProcessor
from ..data.processors.reward import RewardProcessor
from ..data.processors.sft import LABEL_MASKS
from ..data.ranking import LABELS_COLUMN, Ranking, common_start
from ..kernels.cross_entropy import IGNORE_INDEX

OPEN, CLOSE = "\N{MATHEMATICAL LEFT WHITE SQUARE BRACKET}", "\N{MATHEMATICAL RIGHT WHITE SQUARE BRACKET}"
_ESCAPED_MARKS = {ord(mark): ascii(mark)[1:-1] for mark in (OPEN, CLOSE)}
_LONGEST_RUN = 400


def marked(row: Row, processor: RowProcessor) -> str:
    """The text of a row that `processor` encoded."""
    tokenizer = processor.records.tokenizer
    if isinstance(processor, PreferenceProcessor):
        return _marked_preference(row, tokenizer, processor.encoder_decoder)
    if isinstance(processor, RewardProcessor):
        return _marked_ranking(row, tokenizer)
    if isinstance(processor, DistillationProcessor) and row["branches"]:
        examples = (_marked_example(each._asdict(), tokenizer, processor.encoder_decoder) for each in row["branches"])
        return "\n".join(examples)
    if isinstance(processor, PromptProcessor):  # Empty marks stand where the completion will be.
        return _text(row["input_ids"], tokenizer) + OPEN + CLOSE
    if len(branches := split_branches(row)) > 1:
        return "\n".join(f"branch {number}: {marked(each, processor)}" for number, each in enumerate(branches, 1))
    token_row = {name: row[name] for name in ("input_ids", "labels", "attention_mask", *LABEL_MASKS) if name in row}
    collated = {name: values[0].tolist() for name, values in SFTDataCollator()([token_row]).items()}
    return _marked_example(collated, tokenizer, processor.encoder_decoder)


def _marked_example(row: Row, tokenizer: PreTrainedTokenizerBase, encoder_decoder: bool) -> str:
    """The row's text, with each run of labelled tokens in marks."""
    ids, labels = row["input_ids"], row["labels"]
    if encoder_decoder or len(ids) != len(labels):
        answer = [label for label in labels if label != IGNORE_INDEX]
        return f"input:  {_text(ids, tokenizer)}\noutput: {OPEN}{_text(answer, tokenizer)}{CLOSE}"
    unpadded = [token for token, attended in enumerate(row.get("attention_mask") or [1] * len(ids)) if attended]
    pieces = []
    previous: list[int] = []
    for learnt, tokens in groupby(unpadded, key=lambda token: labels[token] != IGNORE_INDEX):
        run = [ids[token] for token in tokens]
        text, previous = _text(run, tokenizer, previous), run
        pieces.append(OPEN + text + CLOSE if learnt else text)
    return "".join(pieces)


def _marked_ranking(row: Row, tokenizer: PreTrainedTokenizerBase) -> str:
    """The tokens that the responses share, and then each one's own in marks, best first."""
    ranking = Ranking.from_row(row)
    first, *others = ranking.sequences
    if not others:
        return OPEN + _text(first, tokenizer) + CLOSE
    shared = first[: common_start(*ranking.sequences)]
    lines = [f"{'shared:':10}{_text(shared, tokenizer)}"] if shared else []
    for _, name, ids in sorted(zip(ranking.ranks, _names(ranking), ranking.sequences, strict=True)):
        lines.append(f"{name:10}{OPEN}{_text(ids[len(shared) :], tokenizer, shared)}{CLOSE}")
    return "\n".join(lines)


def _marked_preference(row: Row, tokenizer: PreTrainedTokenizerBase, encoder_decoder: bool) -> str:
    """Each response whole, best first, with the tokens that are scored in marks."""
    ranking = Ranking.from_row(row)
    lengths = row.get(RESPONSES_BRANCH_LENGTHS) or [None] * len(ranking.ranks)
    names = ["good:" if row[LABEL_COLUMN] else "bad:"] if row.get(LABEL_COLUMN) is not None else _names(ranking)
    responses = zip(ranking.ranks, names, ranking.sequences, row[LABELS_COLUMN], lengths, strict=True)
    lines = []
    for _, name, ids, labels, sizes in sorted(responses, key=lambda response: response[:3]):
        branches = ({"input_ids": a, "labels": b} for a, b in zip(cut(ids, sizes), cut(labels, sizes), strict=True))
        text = "\n".join(_marked_example(branch, tokenizer, encoder_decoder) for branch in branches)
        lines.append(f"{name:10}" + text.replace("\n", f"\n{'':10}"))
    return "\n".join(lines)


def _names(ranking: Ranking) -> list[str]:
    return ["chosen:", "rejected:"] if ranking.ranks == [0, 1] else [f"rank {rank + 1}:" for rank in ranking.ranks]


def _text(ids: list[int], tokenizer: PreTrainedTokenizerBase, before: list[int] | None = None) -> str:
    """`ids` decoded on one line, so that no row can pass for a line of the report."""

    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    # SentencePiece drops the space at the start of a text, so the token before is decoded too.
    context = (before or [])[-1:]
    opening, whole = decode(context), decode(context + ids)
    text = whole.removeprefix(opening) if whole.startswith(opening) else decode(ids)
    if (hidden := len(text) - _LONGEST_RUN) > 40:
        text = f"{text[: _LONGEST_RUN // 2]} [... {hidden:,} characters ...] {text[-_LONGEST_RUN // 2 :]}"
    return printable(text).translate(_ESCAPED_MARKS).replace("\n", "\\n").replace("\t", "\\t")
