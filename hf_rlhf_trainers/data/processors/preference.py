"""Ranked responses for a language model, which is scored on the responses' own tokens."""

from dataclasses import replace

from datasets.features.features import FeatureType, List

from ...kernels.cross_entropy import IGNORE_INDEX
from ..errors import DataError
from ..fields import Row, read_list, read_token_ids
from ..ranking import LABELS_COLUMN, Ranking, common_start, prompt_ids, shared_start
from ..records import Record
from ..truncation import keep_answers, keep_start
from .base import TOKEN_IDS, Encoded
from .reward import RewardProcessor, TrainingRewardProcessor

Labels = list[list[int]]


class PreferenceProcessor(RewardProcessor):
    """Encodes rows as for a reward model, and adds `responses_labels`: for each response, labels as in fine-tuning.

    A row without a prompt has its responses' shared start for one. All responses keep the same part of the prompt,
    so that they are compared on equal terms, and it is computed once.
    """

    def __call__(self, row: Row) -> Encoded:
        record = None if self.is_tokenized(row) else self.read(row)
        whole, labels, warning = (*self._from_token_ids(row), "") if record is None else self._from_record(record, row)
        if self.encoder_decoder:
            kept = [keep_start(ids, self.limits.max_length, self._closing_ids) for ids in whole.sequences]
            kept_labels = [self.limits.check(keep_start(each, self.limits.max_length)) for each in labels]
        else:
            kept, kept_labels = keep_answers(whole.sequences, labels, self.limits.max_length, self._opening_ids)

        before, after = (list(zip(*each, strict=True)) for each in ((whole.sequences, labels), (kept, kept_labels)))
        lengths = [len(ids) + self.encoder_decoder * len(targets) for ids, targets in before]
        kept_lengths = [len(ids) + self.encoder_decoder * len(targets) for ids, targets in after]
        drop_reason = self._drop_reason_of_cut(whole, before, after)
        if any(set(each[0 if self.encoder_decoder else 1 :]) <= {IGNORE_INDEX} for each in kept_labels):
            drop_reason = "a response has no token to score"
        cuts = [length - kept_length for length, kept_length in zip(lengths, kept_lengths, strict=True)]
        encoded = self._row(row, whole, kept, cuts) | {LABELS_COLUMN: kept_labels}
        is_chat = record is not None and record.is_conversation
        return Encoded(encoded, tuple(lengths), sum(cuts), drop_reason, warning, is_chat=is_chat)

    def features(self) -> dict[str, FeatureType]:
        """A ranking's columns, and the labels."""
        return {**super().features(), LABELS_COLUMN: List(TOKEN_IDS)}

    def _from_token_ids(self, row: Row) -> tuple[Ranking, Labels]:
        whole, prompt = Ranking.from_row(row), prompt_ids(row)
        if row.get(LABELS_COLUMN) is not None:
            labels = [read_token_ids(each, LABELS_COLUMN) for each in read_list(row[LABELS_COLUMN], LABELS_COLUMN)]
            lengths_differ = not self.encoder_decoder and [*map(len, labels)] != [*map(len, whole.sequences)]
            if lengths_differ or len(labels) != len(whole.sequences):
                raise DataError(f"`{LABELS_COLUMN}` must hold a label for each token of each response")
            return whole, labels
        if not self.encoder_decoder:
            return whole, _labelled_from(len(prompt) or shared_start(whole.sequences), whole.sequences)
        if not prompt:
            raise DataError("an encoder-decoder needs `prompt_ids` to encode")
        return replace(whole, sequences=[prompt] * len(whole.ranks)), [ids[len(prompt) :] for ids in whole.sequences]

    def _from_record(self, record: Record, row: Row) -> tuple[Ranking, Labels, str]:
        whole, warning = self._tokenize(record, row)
        if record.is_conversation or self.encoder_decoder:
            record = record if record.prompt else _with_shared_prompt(record)
            examples = [self.records.example(replace(record, responses=(response,))) for response in record.responses]
            if self.encoder_decoder and any(each.labels == [IGNORE_INDEX] for each in examples):
                raise DataError("one of its responses has no assistant turn")
            whole = replace(whole, sequences=[each.input_ids for each in examples])
            return whole, [each.labels for each in examples], warning
        # As for a reward model, a text's tokens do not depend on where its prompt ends.
        prompt = [self.records.example(replace(record, responses=())).input_ids] if record.prompt else []
        start = common_start(*prompt, *whole.sequences) if prompt else shared_start(whole.sequences)
        return whole, _labelled_from(start, whole.sequences), warning


class TrainingPreferenceProcessor(TrainingRewardProcessor, PreferenceProcessor):
    """A `PreferenceProcessor` for rows that must hold a preference."""


def _labelled_from(start: int, sequences: list[list[int]]) -> Labels:
    return [[IGNORE_INDEX] * start + ids[start:] for ids in sequences]


def _with_shared_prompt(record: Record) -> Record:
    """Whole conversations are split before the first message that differs, and texts before the first such word."""
    if record.is_conversation:
        start = shared_start(record.responses) if len(record.responses) > 1 else len(record.responses[0]) - 1
    else:
        shared = record.responses[0][: shared_start(record.responses)]
        start = max((index for index, character in enumerate(shared) if character.isspace()), default=0)
    prompt = record.responses[0][:start]
    return replace(record, prompt=prompt, responses=tuple(response[start:] for response in record.responses))
