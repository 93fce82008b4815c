"""Ranked responses for a language model, which is scored on the responses' own tokens."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

from datasets.features.features import FeatureType, List

from ...kernels.cross_entropy import IGNORE_INDEX
from ..branches import RESPONSES_BRANCH_LENGTHS, cut
from ..errors import DataError
from ..fields import Row, read_list, read_token_ids
from ..ranking import LABELS_COLUMN, Ranking, common_start, prompt_ids, shared_start
from ..records import Record
from ..tokenizing import Branch, Draft, Written
from ..truncation import has_label, keep_answers, keep_start
from .base import TOKEN_IDS, Encoded
from .reward import RewardProcessor, TrainingRewardProcessor

Labels = list[list[int]]
Responses = list[list[Branch]]


class PreferenceProcessor(RewardProcessor):
    """Encodes rows as for a reward model, and adds `responses_labels`: for each response, labels as in fine-tuning.

    A row without a prompt has its responses' shared start for one. All responses keep the same part of the prompt,
    so that they are compared on equal terms, and it is computed once.
    """

    def encode(self, row: Row, draft: Draft | None) -> Encoded:
        if draft is None:
            whole, labels = self._from_token_ids(row)
            layouts = row.get(RESPONSES_BRANCH_LENGTHS) or [None] * len(labels)
            sides = zip(whole.sequences, labels, layouts, strict=True)
            before = [list(map(Branch, cut(ids, sizes), cut(targets, sizes))) for ids, targets, sizes in sides]
        else:
            before = self._from_draft(draft)
            whole = draft.ranking([_joined(each.input_ids for each in response) for response in before])
        after = cut(self._fit(list(chain(*before))), [len(response) for response in before])

        lengths, kept_lengths = ([self._length(response) for response in each] for each in (before, after))
        drop_reason = self._drop_reason_of_cut(whole, before, after)
        kept = [_joined(each.input_ids for each in response) for response in after]
        kept_labels = [_joined(each.labels for each in response) for response in after]
        if not all(has_label(each[0 if self.encoder_decoder else 1 :]) for each in kept_labels):
            drop_reason = "a response has no token to score"
        cuts = [length - kept_length for length, kept_length in zip(lengths, kept_lengths, strict=True)]
        columns = self._row(row, whole, kept, cuts) | {LABELS_COLUMN: kept_labels}
        encoded = self._described(Encoded(columns, tuple(lengths), sum(cuts), drop_reason), draft)
        if all(len(response) == 1 for response in after):
            return encoded
        columns[RESPONSES_BRANCH_LENGTHS] = [[len(each.input_ids) for each in response] for response in after]
        longest = tuple(max(len(each.input_ids) for each in response) for response in before)
        return self._with_cost(encoded._replace(lengths=longest), list(chain(*after)))

    def features(self) -> dict[str, FeatureType]:
        """A ranking's columns, the labels, and the lengths of any branches."""
        return super().features() | dict.fromkeys((LABELS_COLUMN, RESPONSES_BRANCH_LENGTHS), List(TOKEN_IDS))

    def _write_responses(self, record: Record) -> list[Written]:
        if not (record.is_conversation or self.encoder_decoder):
            return super()._write_responses(record)
        record = record if record.prompt else _with_shared_prompt(record)
        return [self.records.write_answers(replace(record, responses=(each,))) for each in record.responses]

    def _fit(self, branches: list[Branch]) -> list[Branch]:
        limit, (sequences, labels) = self.limits.max_length, map(list, zip(*branches, strict=True))
        if self.encoder_decoder:
            sequences = [keep_start(ids, limit, self._closing_ids) for ids in sequences]
            labels = [self.limits.check(keep_start(each, limit)) for each in labels]
        else:
            sequences, labels = keep_answers(sequences, labels, limit, self._opening_ids)
        return list(map(Branch, map(self.limits.check, sequences), labels))

    def _length(self, response: list[Branch]) -> int:
        return sum(len(ids) + self.encoder_decoder * len(labels) for ids, labels in response)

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
            raise DataError("an encoder-decoder model needs `prompt_ids` as its encoder's input")
        return replace(whole, sequences=[prompt] * len(whole.ranks)), [ids[len(prompt) :] for ids in whole.sequences]

    def _from_draft(self, draft: Draft) -> Responses:
        record, records = draft.record, self.records
        if record.is_conversation or self.encoder_decoder:
            responses = [records.branches(text) for text in draft.texts]
            if self.encoder_decoder and any(each.labels == [IGNORE_INDEX] for (each,) in responses):
                raise DataError("one of its responses has no assistant turn")
            return responses
        # As for a reward model, a text's tokens do not depend on where its prompt ends.
        sequences = [records.sequence(text) for text in draft.texts]
        prompts = records.branches(records.write_answers(replace(record, responses=()))) if record.prompt else []
        start = common_start(prompts[0].input_ids, *sequences) if prompts else shared_start(sequences)
        return [[Branch(*each)] for each in zip(sequences, _labelled_from(start, sequences), strict=True)]


class TrainingPreferenceProcessor(TrainingRewardProcessor, PreferenceProcessor):
    """A `PreferenceProcessor` for rows that must hold a preference."""


def _joined(parts: Iterable[list[int]]) -> list[int]:
    return list(chain.from_iterable(parts))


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
