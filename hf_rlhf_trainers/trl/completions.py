"""Completions as TRL shows them: to reward functions, and in the table of `log_completions`."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, cast

from datasets import Dataset

from ..data.chat.messages import Message
from ..data.fields import Row
from ..data.tokenizing import RecordTokenizer
from ..metrics.output_files import as_json
from ..rollouts.types import Episode

_SECRET_NAME = re.compile(r"(?<![a-z])(token|key|secret|password)(?![a-z])", re.IGNORECASE)
_ACCESS_TOKEN = r"\b(hf_|gh[a-z]_|github_pat_|sk-|AKIA)[\w-]{16,}"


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


def write_table(
    episodes: Sequence[Episode], names: Sequence[str], advantages: Sequence[float], step: int, args: Any
) -> None:
    """Write a row for each episode, whose rewards come from sources of these `names`. `args` is TRL's config."""
    extras, rows = dict.fromkeys(name for each in episodes for name in each.logged_columns), []
    for each, advantage in zip(episodes, advantages, strict=True):
        row: dict[str, object] = {"step": step, "prompt": each.prompt.content, "completion": each.completion}
        row |= dict(zip(names, each.rewards, strict=True)) | {name: each.logged_columns.get(name) for name in extras}
        rows.append(row | {"advantage": advantage})
    table = Dataset.from_list(_redacted(as_json(rows), _secrets()), on_mixed_types="use_json")
    (folder := Path(args.output_dir, "completions")).mkdir(parents=True, exist_ok=True)
    table.to_parquet(folder / f"completions_{step:05d}.parquet")

    for tracker in map(import_module, sorted({"wandb", "trackio"}.intersection(args.report_to or ()))):
        if getattr(tracker, "run", True) is not None:
            frame = table.to_pandas()
            is_shown = ~frame["prompt"].astype(str).duplicated() | (not args.log_unique_prompts)
            tracker.log({"completions": tracker.Table(dataframe=frame[is_shown])})


def _secrets() -> re.Pattern[str]:
    """The table leaves the machine, and a tool may have shown the policy the environment's variables."""
    values = (value for name, value in os.environ.items() if _SECRET_NAME.search(name) and len(value) >= 8)
    return re.compile("|".join([*map(re.escape, sorted(values, key=len, reverse=True)), _ACCESS_TOKEN]))


def _redacted(value: Any, secrets: re.Pattern[str]) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(each, secrets) for key, each in value.items()}
    if isinstance(value, list):
        return [_redacted(each, secrets) for each in value]
    return secrets.sub("<REDACTED>", value) if isinstance(value, str) else value
