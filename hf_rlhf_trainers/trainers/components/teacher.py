"""The models whose predictions a student learns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from ...data.batches import TokenBatch
from ...data.processors.prompt import Prompt
from ...distributed.collectives import all_reduce_max
from ...distributed.sharding import has_shards
from ...forward.modes import in_eval_mode
from ...forward.readouts.base import in_order
from ...forward.readouts.divergence import DeferredLogits, HeadInputs
from ...forward.runner import ModelRunner
from ...forward.splitting import BatchSplitter
from ...host import on_host
from ...introspection import Model, is_encoder_decoder, is_language_model, shares_weights, unwrap_head, vocabulary_size
from ...kernels.divergence import Logits
from ...models.loading import load_frozen_model
from ...models.options import Loading
from ...models.quantization import keep_4bit_layout
from ...models.tokenizers import own_tokenizer
from ...rollouts.types import Episode
from ..arguments import DistillationArguments, keywords, placing_options
from .critic import GivenModel
from .model_setup import Policy

TEACHER_COLUMN = "teacher_id"
"""With several teachers, a row names its own here. A batch has that teacher's number in its place."""


class Teachers:
    """One teacher, or several by their ids.

    They go among the student's auxiliary models, where every distributed backend finds them and no save does.

    Attributes:
        ids: Those of several teachers. For one that was given alone, nothing.
    """

    def __init__(self, given: GivenModel | Mapping[str, GivenModel], args: DistillationArguments) -> None:
        self.args = args
        self._runners: list[ModelRunner] = []
        options = keywords(args, "teacher_model_init_kwargs")
        self.ids = list(given) if isinstance(given, Mapping) else []
        if not isinstance(given, Mapping):
            self._sources = [(given, options)]
        elif unknown := [name for name in options if name not in given]:
            raise ValueError(f"teacher_model_init_kwargs has unknown teacher IDs {unknown}; expected {self.ids}.")
        else:
            self._sources = [(source, options.get(name, {})) for name, source in given.items()]
        for source, own in self._sources:
            if not isinstance(source, nn.Module | str | PathLike):
                raise TypeError(
                    f"teacher_model takes a model, a name or a dict of those by ID, not {type(source).__name__}."
                )
            if own and isinstance(source, nn.Module):
                raise ValueError(
                    "teacher_model_init_kwargs cannot be applied to a teacher that is already instantiated."
                )
            if isinstance(own.get("token"), str):
                raise ValueError(
                    "teacher_model_init_kwargs is saved and logged, so it must not hold a token. Log in, or set "
                    "HF_TOKEN."
                )

    @property
    def models(self) -> list[Model]:
        """The teachers, once they are attached."""
        return [runner.model for runner in self._runners]

    def attach(self, student: Policy, tokenizer: PreTrainedTokenizerBase | None) -> None:
        """Give the student its teachers, which are loaded for the first student only."""
        teachers = self.models or [self._load(*each, student) for each in self._sources]
        for number, teacher in enumerate(teachers):
            _check(teacher, student, tokenizer)
            keep_4bit_layout(teacher)
            student.companions[f"teacher_{number}"] = teacher.requires_grad_(False).eval()
        self._runners = [ModelRunner(teacher, HeadInputs()) for teacher in teachers]

    def loading_options(self, name: str | PathLike[str], given: dict[str, Any], student: Policy) -> dict[str, Any]:
        """The keywords for loading a teacher: those `given` for it, and else the student's dtype and placing."""
        return placing_options(self.args) | given | {"dtype": Loading.parse(given).dtype or student.dtype}

    def numbering(self, play: Callable[[Sequence[Prompt]], list[Episode]], prompts: Sequence[Prompt]) -> list[Episode]:
        """What `play` makes of the `prompts`. With several teachers, each episode's column has its teacher's number."""
        if not self.ids:
            return play(prompts)
        # An environment's `reset` gets a row's columns, and knows nothing of teachers.
        rows = [dict(each.columns) for each in prompts]
        numbers = [self._number(row.pop(TEACHER_COLUMN, None)) for row in rows]
        episodes = play([replace(each, columns=row) for each, row in zip(prompts, rows, strict=True)])
        for episode, number in zip(episodes, numbers, strict=True):
            episode.prompt = replace(episode.prompt, columns={**episode.prompt.columns, TEACHER_COLUMN: number})
        return episodes

    def logits(self, student: ModelRunner, batch: TokenBatch) -> Logits:
        """Run each row through its teacher, up to the head. Call it inside the `redirect` of the student's runner."""
        if not self.ids:
            return self._run(self._runners[0], student, batch)
        numbers, splitter = on_host(batch.columns[TEACHER_COLUMN]), BatchSplitter(batch, student.tested_path)
        owners, found = numbers.repeat_interleave(on_host(batch.target_counts)), {}
        for number, runner in enumerate(self._runners):
            examples = (numbers == number).nonzero()[:, 0].tolist()
            if examples or has_shards(runner.model):  # A sharded teacher runs in every process.
                found[number] = self._run(runner, student, splitter.part(examples or [0]).batch)
        places = {number: (owners == number).cumsum(0) - 1 for number in found}

        def mixed(tokens: Tensor) -> Tensor:
            own = {number: (owners[tokens] == number).nonzero()[:, 0] for number in found}
            pieces = [found[number](places[number][tokens[each]]).float() for number, each in own.items()]
            return in_order([each.to(pieces[0].device) for each in pieces], [each.tolist() for each in own.values()])

        return mixed

    def sized_for(self, batch: TokenBatch) -> int:
        """The number of tokens to chunk for, such that every process calls a sharded teacher's head equally often."""
        tokens = int(on_host(batch.target_counts).sum())
        return all_reduce_max(tokens, batch.device) if any(map(has_shards, self.models)) else 0

    def _number(self, name: str) -> int:
        if name not in self.ids:
            raise ValueError(f"A row has `{TEACHER_COLUMN}={name!r}`, which is not among the teachers {self.ids}.")
        return self.ids.index(name)

    def _run(self, runner: ModelRunner, student: ModelRunner, batch: TokenBatch) -> DeferredLogits:
        with torch.no_grad(), in_eval_mode(runner.model):
            runner.follow(student, self.args.device, "teacher")
            return runner.forward(batch, HeadInputs())

    def _load(self, source: GivenModel, options: dict[str, Any], student: Policy) -> Model:
        if not isinstance(source, nn.Module):
            source = load_frozen_model(source, "teacher_model", **self.loading_options(source, options, student))
        return unwrap_head(source)


def _check(teacher: Model, student: Policy, tokenizer: PreTrainedTokenizerBase | None) -> None:
    if shares_weights(teacher, student.pretrained_model):
        raise ValueError(
            "teacher_model shares weights with the student, so it would change during training. Load a separate "
            "copy, or pass its name."
        )
    if not is_language_model(teacher) or is_encoder_decoder(teacher) != is_encoder_decoder(student):
        raise ValueError("The teacher and the student must both be causal language models, or both encoder-decoders.")
    if (size := vocabulary_size(teacher)) != vocabulary_size(student):
        raise ValueError(
            f"The teacher has vocab_size {size} and the student {vocabulary_size(student)}. Distillation compares "
            "their predictions token by token, so they need the same vocabulary."
        )
    if tokenizer is not None and (own := own_tokenizer(teacher)) is not None:
        # Models of one family name their special tokens differently.
        ids, special = tokenizer.get_vocab(), {*own.get_added_vocab(), *tokenizer.get_added_vocab()}
        if moved := [
            word for word, id_ in own.get_vocab().items() if ids.get(word, id_) != id_ and word not in special
        ]:
            raise ValueError(
                f"The teacher's tokenizer gives {len(moved)} tokens other ids than the student's does, such as "
                f"{min(moved)!r}. Distillation compares their predictions by id, so they need the same vocabulary."
            )
