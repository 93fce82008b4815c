"""The table of `log_completions`, as TRL writes it and sends it to trackers."""

import os
import re
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from datasets import Dataset

from ..metrics.output_files import as_json
from ..rollouts.types import Episode

_SECRET_NAME = re.compile(r"(?<![a-z])(token|key|secret|password)(?![a-z])", re.IGNORECASE)
_ACCESS_TOKEN = r"\b(hf_|gh[a-z]_|github_pat_|sk-|AKIA)[\w-]{16,}"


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
