"""From prompts to episodes: one turn or several, from an engine or from a script's own `rollout_func`."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

import torch

from ..data.chat.calls import Call, CallReader
from ..data.chat.messages import message
from ..data.chat.replies import ReplyReader
from ..data.errors import short
from ..data.fields import Row
from ..data.processors.prompt import Prompt, PromptProcessor
from ..data.records import Content
from ..distributed.collectives import all_reduce_max
from ..distributed.sharding import has_shards
from ..errors import TrajectoryError
from ..introspection import Model, check_token_ids, is_encoder_decoder
from .conversation import ContextWriter, Conversation
from .engines.base import RolloutEngine
from .tools import Toolbox
from .types import Episode, RolloutRequest, Trajectory

Seeds = Sequence[Sequence[int]]
RolloutFunc = Callable[[list[Content]], Row]
_ROLLOUT_KEYS = ("prompt_ids", "completion_ids", "logprobs")


@dataclass
class Actor:
    """Plays episodes. If the `model` is sharded, all processes call it together.

    Attributes:
        settings: What every request is like.
        batch_size: The most requests in a call of an engine that has no queue.
        max_tool_turns: How many of an episode's turns have their calls answered.
        rollout_func: Plays in the engine's place.
        environments: Those of the latest call's episodes.
    """

    engine: RolloutEngine
    model: Model
    device: torch.device
    processor: PromptProcessor
    reader: ReplyReader
    settings: RolloutRequest
    batch_size: int
    toolbox: Toolbox | None = None
    max_tool_turns: int | None = None
    rollout_func: RolloutFunc | None = None
    environments: list[object] | None = None

    def __call__(self, prompts: Sequence[Prompt], seeds: Seeds) -> list[Episode]:
        """One episode for each prompt, still without its reward."""
        if self.rollout_func is not None:
            output = self.rollout_func(copy.deepcopy([each.content for each in prompts]))
            return list(map(self._given_episode, prompts, _rows(output, len(prompts))))
        if self.toolbox is not None:
            return self._with_tools(self.toolbox, prompts, seeds)
        pairs = zip(prompts, seeds, strict=True)
        requests = [self.settings._replace(prompt=prompt, seed=seed) for prompt, seed in pairs]
        return list(map(self.episode, prompts, self.generate(requests)))

    def generate(self, requests: Sequence[RolloutRequest]) -> list[Trajectory]:
        """One turn for each of any number of requests."""
        size, trajectories = (self.engine.queues_requests and len(requests)) or self.batch_size, []
        for start in range(0, size * self._most(-(-len(requests) // size)), size):
            own = requests[start : start + size]
            given = own or [self.settings._replace(max_new_tokens=1)]  # The others need this process in their passes.
            self._check(found := self.engine.generate(given), len(given))
            trajectories += found[: len(own)]
        return trajectories

    @cached_property
    def read_calls(self) -> CallReader:
        """Takes a turn apart."""
        return CallReader(self.processor.records.chat, self.reader)

    def _check(self, found: object, requests: int) -> None:
        engine = type(self.engine).__name__
        if not isinstance(found, Sequence) or not all(isinstance(each, Trajectory) for each in found):
            raise TrajectoryError(f"{engine} returned {short(found)}; expected a list of Trajectory objects.")
        if len(found) != requests:
            raise TrajectoryError(f"{engine} returned {len(found)} trajectories for {requests} requests.")
        try:
            check_token_ids(self.model, torch.tensor([token for each in found for token in each.token_ids]))
        except ValueError as error:
            raise TrajectoryError(f"{engine} returned tokens that the model cannot read. {error}") from None

    def _most(self, number: int) -> int:
        return all_reduce_max(number, self.device) if has_shards(self.model) else number

    def _with_tools(self, toolbox: Toolbox, prompts: Sequence[Prompt], seeds: Seeds) -> list[Episode]:
        sessions, writer = toolbox.start(prompts), ContextWriter(self.processor)
        self.environments = [each.environment for each in sessions if each.environment is not None] or None
        talks = [Conversation(writer, each.prompt, self.settings.max_new_tokens) for each in sessions]
        active = list(range(len(talks)))
        for turn in count():
            if not self._most(len(active)):
                break
            requests = [self._next_request(talks[row], seeds[row], turn) for row in active]
            calling: dict[int, list[Call]] = {}
            for row, trajectory in zip(active, self.generate(requests), strict=True):
                if calls := self._add_turn(toolbox, talks[row], trajectory, bool(sessions[row].tools)):
                    talks[row].turns.is_cut = True  # Until its results are added.
                    calling |= {row: calls} if turn != self.max_tool_turns else {}
            answers = toolbox.answer([(sessions[row], calls) for row, calls in calling.items()])
            for row, answered in zip(calling, answers, strict=True):
                (results, failures), turns = zip(*answered, strict=True), talks[row].turns
                turns.calls, turns.failures = turns.calls + len(results), turns.failures + sum(failures)
                turns.is_cut = not talks[row].add_results(results)
            active = [row for row in calling if not talks[row].turns.is_cut]

        episodes = []
        for talk in talks:
            last, trajectory = talk.turns.messages[-1], talk.trajectory()
            texts = {"text": last["content"], "joint": "", "reasoning": last.get("reasoning_content", "")}
            episodes.append(Episode(talk.prompt, trajectory, measures=_measures(trajectory), turns=talk.turns, **texts))
        return episodes

    def _next_request(self, talk: Conversation, seed: Sequence[int], turn: int) -> RolloutRequest:
        # Seeds that differ only by zeros at their end are the same, so a later turn's lies beyond any episode's.
        seed = [*seed, 0, 0, turn] if turn else seed
        return self.settings._replace(
            prompt=replace(talk.prompt, ids=talk.context), seed=seed, max_new_tokens=talk.room
        )

    def _add_turn(self, toolbox: Toolbox, talk: Conversation, trajectory: Trajectory, has_tools: bool) -> list[Call]:
        """Returns its calls. A turn that the length limit has cut has none."""
        turn, calls = None, list[Call]()
        if has_tools and trajectory.stopped:
            text, schemas = self._text(trajectory), talk.prompt.template_options["tools"]
            turn, calls = self.read_calls(trajectory.token_ids, text, talk.context, schemas)
        if turn is None or (any(call.error for call in calls) and not toolbox.answers_unreadable):
            turn, calls = message("assistant", *self.reader.reply(self._text(trajectory), talk.context)), []
        ids = trajectory.token_ids
        is_closed = ids[-1] in self.settings.stop_token_ids or self.reader.length_to_stop(ids) is not None
        talk.add_turn(trajectory, turn, is_closed)
        return calls

    def _given_episode(self, prompt: Prompt, row: Row) -> Episode:
        """The episode in a `rollout_func`'s `row`."""
        start, ids, logprobs = (row[key] for key in _ROLLOUT_KEYS)
        mask = [True] * len(ids) if row.get("env_mask") is None else list(map(bool, row["env_mask"]))
        if not len(start) or not any(mask):
            raise ValueError(f"rollout_func returned no prompt_ids, or no sampled token, for {short(prompt.content)}.")
        # TRL's engines give a list for each token, with the sampled one's first.
        known = [None] * len(ids) if logprobs is None else logprobs
        logprobs = [(each[0] if isinstance(each, list) else each) or 0.0 for each in known]
        trajectory = Trajectory(ids, mask, logprobs, stopped=int(ids[-1]) in self.settings.stop_token_ids)
        columns = {key: value for key, value in row.items() if key not in (*_ROLLOUT_KEYS, "env_mask")}
        prompt = replace(prompt, ids=[*map(int, start)], columns={**prompt.columns, **columns})
        check_token_ids(self.model, torch.tensor(prompt.ids + trajectory.token_ids))
        return self.episode(prompt, trajectory)

    def _text(self, trajectory: Trajectory, before: Sequence[int] = ()) -> str:
        """A turn without its terminator, as it reads after the tokens `before`."""
        reader, ids = self.reader, trajectory.token_ids
        has_stop_string = reader.length_to_stop(ids, self.settings.stop_strings) is not None
        ids = ids[:-1] if trajectory.stopped and not has_stop_string else ids
        text = reader.continuation(before, ids)
        return text.partition(reader.stop_text)[0] if reader.stop_text else text

    def episode(self, prompt: Prompt, trajectory: Trajectory) -> Episode:
        """The episode of one turn, with its text."""
        is_seq2seq = is_encoder_decoder(self.model)
        if isinstance(prompt.content, str):
            answer, reasoning = self._text(trajectory, () if is_seq2seq else prompt.ids), ""
        else:
            answer, reasoning = self.reader.reply(self._text(trajectory), prompt.ids)
        return Episode(
            prompt, trajectory, answer, " " if is_seq2seq else "", _measures(trajectory), reasoning=reasoning
        )


def _rows(output: Row, count: int) -> list[Row]:
    """What a `rollout_func` returned, for each of its prompts. A value that is no list is that of all."""
    if missing := [key for key in _ROLLOUT_KEYS if key not in output]:
        raise ValueError(f"rollout_func must return {', '.join(_ROLLOUT_KEYS)}, and left out {missing[0]}.")
    lists = {
        key: each for key, each in output.items() if isinstance(each, list | tuple) or getattr(each, "ndim", 0) > 0
    }
    for key, each in lists.items():
        if len(each) != count:
            raise ValueError(f"rollout_func returned {len(each)} {key} for {count} prompts; expected one for each.")
    return [{**output, **{key: each[row] for key, each in lists.items()}} for row in range(count)]


def _measures(trajectory: Trajectory) -> dict[str, list[float]]:
    measures = dict.fromkeys(("sampler_log_probs", "log_probs"), trajectory.masked(trajectory.logprobs))
    return measures | {"entropy": trajectory.masked(trajectory.entropy or [])}
