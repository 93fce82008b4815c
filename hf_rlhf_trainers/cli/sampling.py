"""The answers of `hf-rlhf predict`, from the engines that the online trainers sample with."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from typing import cast

import torch
from accelerate.utils import gather_object
from transformers import GenerationConfig

from ..data.chat.replies import ReplyReader
from ..data.processors.prompt import PromptProcessor
from ..errors import require
from ..forward.modes import in_eval_mode
from ..rollouts.actor import Actor
from ..rollouts.engines.base import RolloutEngine
from ..rollouts.types import Episode, RolloutRequest, Trajectory
from ..trainers.arguments import OnlineArguments, SFTArguments
from ..trainers.components.engine_setup import built_in_engine, check_sampling, request_settings, vllm_engine
from ..trainers.components.episodes import EpisodeSampler
from ..trainers.sft import SFTTrainer
from ..trainers.validation import with_defaults
from .inputs import PredictInputs, reward_source

_FROM_CONFIG = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "stop_strings")
# The options of a generation config that rollout engines ignore, each with the value that switches it off.
_NOT_APPLIED = {"num_beams": 1, "typical_p": 1} | dict.fromkeys(
    ("min_length", "min_new_tokens", "no_repeat_ngram_size", "bad_words_ids", "sequence_bias", "suppress_tokens")
)
_NOT_APPLIED |= dict.fromkeys(("begin_suppress_tokens", "forced_bos_token_id", "epsilon_cutoff", "eta_cutoff"))
_QUEUED_BATCHES = 8  # Enough to keep an engine with a queue busy, and little to lose if the job is killed.
_CHECKED_ANSWERS = 8


def sampling_arguments(inputs: PredictInputs, args: SFTArguments, is_steered: bool) -> OnlineArguments:
    """Convert the options of `predict` into `OnlineArguments`. Raise if they cannot be used together."""
    sampling = cast(OnlineArguments, with_defaults(copy.copy(args), OnlineArguments))
    shared = {each.name for each in fields(inputs)} & {each.name for each in fields(OnlineArguments)}
    given = {name: value for name in shared if (value := getattr(inputs, name)) != getattr(PredictInputs, name)}
    size = max(sampling.per_device_rollout_batch_size, inputs.num_return_sequences)
    vars(sampling).update({"per_device_rollout_batch_size": size} | given)
    check_sampling(sampling, has_engine=inputs.rollout_engine is not None)
    if not inputs.use_vllm and (idle := sorted(name for name in given if name.startswith("vllm_"))):
        raise ValueError(f"--{idle[0]} needs --use_vllm.")
    if inputs.uses_engine and (args.generation_num_beams or 1) > 1:
        raise ValueError(
            "Beam search does not work with several answers, stop strings or a rollout engine. Leave out "
            "--generation_num_beams."
        )
    if is_steered and (inputs.use_vllm or inputs.use_transformers_continuous_batching):
        raise ValueError(
            "A model with ILQL heads cannot generate with vLLM or continuous batching, which would ignore the heads. "
            "Leave out --use_vllm and --use_transformers_continuous_batching."
        )
    if inputs.use_vllm and inputs.vllm_mode == "colocate":
        require("vllm", "--use_vllm")
    return sampling


def named_engine(name: str) -> RolloutEngine:
    """An instance of the class that `module:Class` or `file.py:Class` names."""
    found = name if name.endswith(".py") else reward_source(name)
    if isinstance(found, str):
        raise ValueError(f"Name --rollout_engine as module:Class or file.py:Class, not as {name}. See also --use_vllm.")
    try:
        engine = found()
    except TypeError as error:
        raise ValueError(f"{name} cannot be built without arguments: {error}") from error
    if not isinstance(engine, RolloutEngine):
        raise ValueError(f"{name} is not a RolloutEngine.")
    return engine


class Sampler:
    """Samples with the model of a `trainer` whose loop has prepared it.

    Args:
        args: From `sampling_arguments`. Options that `inputs` does not set come from the model's generation config.
        engine: The user's own engine, or None for a built-in one.
    """

    def __init__(
        self, trainer: SFTTrainer, inputs: PredictInputs, args: OnlineArguments, engine: RolloutEngine | None
    ) -> None:
        self._count, self._args, self._warn = inputs.num_return_sequences, args, trainer.warning_once
        model, tokenizer = trainer.model, trainer.data_pipeline.tokenizer
        assert tokenizer is not None
        if inputs.uses_engine:
            self._follow(model.generation_config, inputs)
        runner, reader = trainer.runner_for(trainer.model_wrapped), ReplyReader(tokenizer)
        self.settings, size = request_settings(args, model, tokenizer), args.per_device_rollout_batch_size
        if args.use_vllm:
            engine = vllm_engine(args, model, tokenizer, partial(self._warn, in_any_process=True))
        engine = engine or built_in_engine(args, runner, reader, trainer.accelerator, self.settings, size)
        processor = PromptProcessor(tokenizer, trainer.data_pipeline.limits(model))
        size = size // self._count * self._count or size  # A prompt's answers share a batch, and so its tokens.
        self.actor = Actor(engine, runner.model, args.device, processor, reader, self.settings, size)
        self._checker = EpisodeSampler(self.actor, Actor.__call__, runner, None, None, args, is_on_policy=True)

    @property
    def prompts_at_a_time(self) -> int:
        """How many prompts fill a process's engine."""
        batches = _QUEUED_BATCHES if self.actor.engine.queues_requests else 1
        return max(self.actor.batch_size // self._count, 1) * batches

    @contextmanager
    def synced(self) -> Iterator[None]:
        """Give the engine the model's weights on entry, and let it free its memory on exit."""
        self._checker.sync()
        yield
        self.actor.engine.sleep()

    def __call__(self, requests: Sequence[RolloutRequest]) -> list[list[Trajectory]]:
        """All the answers to each request. Every process calls it with the same ones, and samples for its share."""
        share, count = -(-len(requests) // self._args.world_size), self._count
        own = requests[self._args.process_index * share :][:share]
        own = [each._replace(seed=[*each.seed, number]) for each in own for number in range(count)]
        episodes = self._checker.repeating_if_stale(partial(self._play, own))
        found = gather_object([each.trajectory for each in episodes])
        return [found[start : start + count] for start in range(0, len(found), count)]

    def _follow(self, config: GenerationConfig, inputs: PredictInputs) -> None:
        for name in _FROM_CONFIG:
            if getattr(inputs, name) is None and getattr(config, name, None):
                setattr(self._args, name, getattr(config, name))
        if not inputs.generation_options.get("do_sample", config.do_sample):
            self._args.top_k = 1
        if asked := [name for name, idle in _NOT_APPLIED.items() if (getattr(config, name, None) or idle) != idle]:
            self._warn(f"The model's generation config sets {', '.join(asked)}, which a rollout engine does not apply.")

    def _play(self, requests: Sequence[RolloutRequest]) -> list[Episode]:
        with torch.no_grad(), in_eval_mode(self.actor.model):
            episodes = list(map(self.actor.episode, (each.prompt for each in requests), self.actor.generate(requests)))
        if self.actor.engine.dtype is not None:  # It holds a copy of the weights, which a server may have lost.
            self._checker.measure(episodes[-_CHECKED_ANSWERS:])
        return episodes
