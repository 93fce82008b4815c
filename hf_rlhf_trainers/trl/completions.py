"""Completions as TRL shows them to reward functions."""

from contextlib import suppress
from dataclasses import replace
from typing import cast

from ..data.chat.messages import Message
from ..data.fields import Row
from ..data.tokenizing import RecordTokenizer
from ..rollouts.types import Episode


def decode_as_trl(episode: Episode, records: RecordTokenizer) -> None:
    """Leave every special token out of its text. Reasoning is apart with tools, or if the tokenizer parses replies."""
    ids, prompt, tokenizer = episode.trajectory.token_ids, episode.prompt, records.tokenizer
    if episode.turns is not None:
        tags = records.chat.reasoning_tags
        episode.turns.messages = [_with_reasoning_apart(each, *tags) for each in episode.turns.messages]
        return
    if ids[-1] == tokenizer.pad_token_id:  # TRL takes a last padding for an end.
        episode.trajectory = replace(episode.trajectory, stopped=True)
    episode.text, episode.reasoning = str(tokenizer.decode(ids, skip_special_tokens=True)), ""
    if not isinstance(prompt.content, str) and getattr(tokenizer, "response_template", None) is not None:
        with suppress(TypeError, ValueError):  # The policy may write anything.
            parsed = cast(Row, tokenizer.parse_response(ids, prefix=prompt.ids))
            if parsed and isinstance(answer := parsed.get("content") or "", str):
                episode.text = answer.removesuffix(tokenizer.eos_token)
                episode.reasoning = parsed.get("reasoning_content") or ""


def _with_reasoning_apart(turn: Message, opener: str, closer: str) -> Message:
    """An episode has it so already if the template's tags are special tokens."""
    if turn["role"] != "assistant" or not closer or closer not in turn["content"]:
        return turn
    reasoning, _, answer = turn["content"].partition(closer)
    return {**turn, "content": answer.lstrip(), "reasoning_content": reasoning.strip().removeprefix(opener).strip()}
