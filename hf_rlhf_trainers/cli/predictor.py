"""From a few rows of a dataset to their lines in the predictions file."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from transformers import set_seed

from ..data.chat.replies import ReplyReader
from ..data.errors import DataError
from ..data.fields import Row
from ..data.formats import read_record
from ..data.predictions import before_turn, prompt_keys, with_columns
from ..data.preprocess import EncodedRows
from ..data.processors.prompt import Prompt
from ..data.processors.sft import SOURCE_COLUMN, SFTProcessor, Source
from ..data.records import Content, Record
from ..data.rows import RowSource, without_filler
from ..data.truncation import has_label
from ..forward.hooks import overriding
from ..introspection import is_encoder_decoder
from ..metrics.predictions import PredictionReader
from ..metrics.records import EvalRecord, Predictions
from ..rollouts.engines.base import RolloutEngine, up_to_stop
from ..rollouts.generation import completion_limit
from ..rollouts.types import RolloutRequest, Trajectory
from ..trainers.arguments import OnlineArguments
from ..trainers.sft import SFTTrainer
from .inputs import PredictInputs
from .jobs import Result
from .sampling import Sampler

_Answers = list[tuple[EvalRecord, list[Trajectory]]]
_UNCOUNTED = ("prompt", "reasoning", "message")  # No metric reads these fields of a record.


class _Question(NamedTuple):
    """One turn to predict: the trainer's encoded row, its prompt and label, and the rollout engine's request."""

    encoded: Row
    source: Source
    request: RolloutRequest

    @property
    def is_labelled(self) -> bool:
        return bool(self.source["answer_ids"]) or has_label(self.encoded.get("labels") or [])


class Predictor:
    """Checks every row of `source`, and then answers any range of them. All processes call it together.

    Attributes:
        chunk_size: How many rows keep all processes busy.
        loop_metrics: The largest value of each time and memory metric that the trainer's loops have reported.
    """

    def __init__(
        self,
        trainer: SFTTrainer,
        source: RowSource,
        inputs: PredictInputs,
        sampling: OnlineArguments,
        engine: RolloutEngine | None,
    ) -> None:
        self._trainer, self._source, self._inputs = trainer, source, inputs
        data, args = trainer.data_pipeline, trainer.args
        self._encoded: Any = data.encode(source, "test", trainer.model)
        if (tokenizer := data.tokenizer_for(trainer.model)) is None:
            raise ValueError(f"{inputs.model} has no tokenizer to decode its answers with. Save one into its folder.")
        self._read, self._reader = PredictionReader(tokenizer, trainer.warning_once), ReplyReader(tokenizer)
        self._is_seq2seq = is_encoder_decoder(trainer.model)
        self._starts, sampling.max_length = self._survey()
        self.loop_metrics: dict[str, float] = {}
        self._loop([], generates=False)  # It puts the model on its devices, and gives it to a distributed backend.
        self.sampler = Sampler(trainer, inputs, sampling, engine)
        size = self.sampler.prompts_at_a_time if inputs.uses_engine else args.per_device_eval_batch_size
        self.chunk_size = size * args.world_size

    def __call__(self, indices: range) -> Iterator[Result]:
        """Yield each row's output lines, one for each predicted turn, with the records that the metrics need."""
        rows = [[self._question(index, self._encoded[at]) for at in self._turns(index)] for index in indices]
        questions = [each for row in rows for each in row]
        entropy = [self._trainer.args.seed, indices.start, self._trainer.args.process_index]
        set_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))  # So that a resumed job draws the same.
        answers = iter(self._sample(questions) if self._inputs.uses_engine else self._generate(questions))
        for index, row in zip(indices, rows, strict=True):
            own = list(zip(row, answers, strict=False))
            notes = [{name: record[name] for name in record if name not in _UNCOUNTED} for _, (record, _) in own]
            yield Result([self._line(index, question, *answer) for question, answer in own], notes)

    def _generate(self, questions: list[_Question]) -> _Answers:
        """One answer each from the trainer, whose pass for the loss also computes the prompt."""
        tokens = np.asarray(self._loop([each.encoded for each in questions], generates=True).predictions)
        pairs = zip(questions, (ids[ids >= 0].tolist() for ids in tokens[:, int(self._is_seq2seq) :]), strict=True)
        answers = ([up_to_stop(each.request, self._reader, ids, [0.0] * len(ids))] for each, ids in pairs)
        return list(zip(self._trainer.eval_records.records, answers, strict=True))

    def _sample(self, questions: list[_Question]) -> _Answers:
        """Sample answers with the rollout engine. The metrics compare each prompt's first answer with its label."""
        pairs = zip(questions, self.sampler([each.request for each in questions]), strict=True)
        found = [(self._read(each.source, answers[0].token_ids), answers) for each, answers in pairs]
        if labelled := [at for at, each in enumerate(questions) if each.is_labelled]:
            self._loop([questions[at].encoded for at in labelled], generates=False)
            for at, losses in zip(labelled, self._trainer.eval_records.records, strict=True):
                found[at][0].update(losses)
        return found

    def _loop(self, rows: Sequence[Row], generates: bool) -> Predictions:
        """Run `trainer.predict` on encoded rows, without metrics or callbacks, which the job handles once."""
        trainer, options = self._trainer, self._inputs.generation_options
        with (
            overriding(trainer.args, predict_with_generate=generates, prediction_loss_only=not generates),
            overriding(trainer, summarize=lambda _: {}),
            overriding(trainer.callback_handler, callbacks=[]),
        ):
            output = trainer.predict(trainer.data_pipeline.mark_encoded(EncodedRows(rows)), None, "predict", **options)
        for name, value in (output.metrics or {}).items():
            if "_mem_" in name or name.endswith("preparation_time"):
                self.loop_metrics[name] = max(value, self.loop_metrics.get(name, value))
        return output

    def _survey(self) -> tuple[list[int], int]:
        """Check every prompt. Return the index of each row's first turn, and the longest prompt plus answer."""
        starts, longest = [0], 0
        for at in range(len(self._encoded)):
            source = self._source_of(self._encoded[at])
            try:
                if not source["prompt_ids"]:
                    raise ValueError("it has no prompt; use `prompt` or `messages`.")
                longest = max(longest, len(source["prompt_ids"]) + self._limit(source))
            except ValueError as error:
                raise DataError(f"{self._source.place(len(starts) - 1)}: {error}") from None
            starts += [] if source.get("is_earlier") else [at + 1]
        return starts, longest

    def _turns(self, index: int) -> range:
        return range(self._starts[index], self._starts[index + 1])

    def _limit(self, source: Source) -> int:
        args = self._trainer.args
        options = {"max_new_tokens": args.max_new_tokens, "max_length": args.generation_max_length}
        return completion_limit(self._trainer.model, options, source["prompt_ids"])

    def _source_of(self, encoded: Row) -> Source:
        if encoded.get(SOURCE_COLUMN) is None:  # A tokenised dataset passes unchanged.
            encoded = self._trainer.data_pipeline.processor(self._trainer.model, "test", is_file=True)(encoded).row
        return encoded[SOURCE_COLUMN]

    def _question(self, index: int, encoded: Row) -> _Question:
        source, part, row = self._source_of(encoded), *self._row(index)
        renamed, turn = (part.columns or self._trainer.data_pipeline.options.columns)(row), source.get("turn")
        if SFTProcessor.is_tokenized(renamed):
            record = Record(self._reader.text(source["prompt_ids"]), ())
        else:
            record = before_turn(read_record(renamed, ranking=False), turn)
        prompt = Prompt(source["prompt_ids"], record.prompt, row, record.template_options)
        seed = [self._trainer.args.seed, index, turn or 0]
        request = self.sampler.settings._replace(prompt=prompt, seed=seed, max_new_tokens=self._limit(source))
        return _Question(encoded, source, request)

    def _row(self, index: int) -> tuple[RowSource, Row]:
        """The dataset that holds row `index`, and that row with its original columns."""
        number, index = self._source.rows.locate(index) if self._source.parts else (0, index)
        part = self._source.members[number]
        return part, cast(Row, without_filler(part.rows[index], getattr(part.rows, "features", None)))

    def _line(self, index: int, question: _Question, record: EvalRecord, answers: list[Trajectory]) -> Row:
        prompt, has_turns = question.request.prompt, self._trainer.data_pipeline.options.predict_turns == "all"
        line = ({"row": index, "turn": record["turn"]} if has_turns else {}) | {**self._trainer.prediction_row(record)}
        line["responses"] = [self._response(question, each.token_ids) for each in answers]
        line["stopped"] = [each.stopped for each in answers]
        return with_columns(line | prompt_keys(prompt.content, prompt.template_options), prompt.columns)

    def _response(self, question: _Question, ids: list[int]) -> Content:
        if isinstance((prompt := question.request.prompt).content, str):
            return self._reader.continuation(() if self._is_seq2seq else prompt.ids, ids)
        return [self._read(question.source, ids)["message"]]
