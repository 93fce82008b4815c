"""Episodes for people to see: as metrics, as lines of a file, and as a table."""

import shutil
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from statistics import fmean, pstdev

from tqdm.auto import tqdm

from ...data.errors import printable
from ...data.fields import Row
from ...errors import naming_failed_write
from ...forward.hooks import overriding
from ...metrics.output_files import append_lines, as_json
from ...rollouts.types import Episode
from ..arguments import OnlineArguments

COMPLETIONS_NAME = "completions.jsonl"

_HIDDEN_NAME = f"_{COMPLETIONS_NAME}"
_ROWS, _LINES = 4, 12


def is_reward(metric: str) -> bool:
    """Whether a metric is the mean reward, or that of one source."""
    return metric == "reward" or metric.startswith("rewards/")


def mean_logprob_gap(episodes: Sequence[Episode]) -> float | None:
    """How far the engine's log-probability of a token is from the trainer's, if any episode was checked."""
    checked = [each for each in episodes if each.logprob_gap is not None]
    return sum(each.logprob_gap or 0 for each in checked) / sum(each.length for each in checked) if checked else None


class EpisodeReport:
    """Reports on episodes whose rewards come from the sources with these `names`."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names, self._is_hiding = names, False
        self._unprinted: list[Row] = []

    def metrics(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """The `statistics` that have a value, and the means of what reward functions have logged."""
        found, logged = self.statistics(episodes), [pair for each in episodes for pair in each.logged_metrics]
        for name in dict(logged):
            is_taken = name in found or name in ("loss", "epoch", "step", "grad_norm", "learning_rate")
            found[f"custom/{name}" if is_taken else name] = _mean(value for key, value in logged if key == name)
        return {name: value for name, value in found.items() if value is not None}

    def statistics(self, episodes: Sequence[Episode]) -> dict[str, float | None]:
        """The rewards first. One that no episode has is None."""
        rewards = [each.reward for each in episodes if each.reward is not None]
        found = {"reward": _mean(rewards), "reward_std": pstdev(rewards) if rewards else None}
        for part, name in enumerate(self.names if len(self.names) > 1 else ()):
            found[f"rewards/{name}"] = _mean(each.rewards[part] for each in episodes)
        found["kl"] = _mean(each.kl for each in episodes if "reference_log_probs" in each.measures)
        found["entropy"] = _mean(entropy for each in episodes for entropy in each.measures["entropy"])
        found["completion_length"] = _mean(each.length for each in episodes)
        found["stopped"] = _mean(each.trajectory.stopped for each in episodes)
        found["sampling/logprob_gap"] = mean_logprob_gap(episodes)
        if turns := [each.turns for each in episodes if each.turns is not None]:
            calls = sum(each.calls for each in turns)
            found["tools/call_frequency"] = calls / len(turns)
            found["tools/failure_frequency"] = sum(each.failures for each in turns) / max(calls, 1)
            found["tools/cut_frequency"] = _mean(each.is_cut for each in turns)
        return found

    def describe(self, episode: Episode) -> dict[str, object]:
        """An episode as the file of predictions has it."""
        row: dict[str, object] = {"prompt": episode.prompt.content, "predict": episode.text}
        row |= {"reasoning": episode.reasoning} if episode.reasoning else {}
        row |= {"messages": as_json(episode.turns.messages)} if episode.turns is not None else {}
        row |= {"reward": episode.reward} if self.names else {}
        row |= {"rewards": dict(zip(self.names, episode.rewards, strict=True))} if len(self.names) > 1 else {}
        row |= {"kl": episode.kl} if "reference_log_probs" in episode.measures else {}
        return row | ({"extra": as_json(episode.logged_columns)} if episode.logged_columns else {})

    def keep(self, step: int, episodes: Sequence[Episode], advantages: Sequence[float], args: OnlineArguments) -> None:
        """Add a rollout's first episodes to the file of completions, and hold them for `print_table`."""
        printed = _ROWS if args.num_completions_to_print is None else args.num_completions_to_print
        rows = []
        for episode, advantage in zip(episodes[: max(printed, args.num_logged_completions)], advantages, strict=False):
            rewards, columns = dict(zip(self.names, episode.rewards, strict=True)), as_json(episode.prompt.columns)
            rows.append(
                {"step": step, **self.describe(episode), "rewards": rewards, "advantage": advantage, "columns": columns}
            )
        self._unprinted = list(rows[:printed])
        if written := rows[: args.num_logged_completions]:
            with naming_failed_write(file := self.file(args)):
                append_lines(written, file)

    def file(self, args: OnlineArguments) -> Path:
        """The file of completions, under the name that it has now."""
        hidden = Path(args.output_dir, _HIDDEN_NAME)
        return hidden if self._is_hiding or hidden.exists() else hidden.with_name(COMPLETIONS_NAME)

    @contextmanager
    def hiding_file(self, args: OnlineArguments, for_good: bool = False) -> Iterator[None]:
        """Give the file a name that `Trainer` does not upload. It keeps that if an upload may still be running."""
        shown, hidden = (Path(args.output_dir, name) for name in (COMPLETIONS_NAME, _HIDDEN_NAME))
        if args.process_index == 0 and self.file(args) == shown and shown.exists():
            shown.rename(hidden)
        with overriding(self, _is_hiding=True):
            yield
        if args.process_index == 0 and not (for_good or self._is_hiding) and hidden.exists():
            hidden.replace(shown)

    def print_table(self) -> None:
        """Print the episodes that were kept last, unless they have been printed."""
        if not (rows := self._unprinted):
            return
        self._unprinted, width = [], max(shutil.get_terminal_size((120, 24)).columns, 80) - 6
        widths = (width * 3 // 10, width * 9 // 20, width // 4)
        lines = [f"Completions at step {rows[0]['step']}"]
        for cells in (("Prompt", "Completion", "Rewards"), *map(_cells, rows)):
            columns = zip_longest(*map(_wrapped, cells, widths), fillvalue="")
            lines += [" | ".join(map(str.ljust, line, widths)).rstrip() for line in columns]
            lines.append("-+-".join("-" * each for each in widths))
        tqdm.write("\n".join(lines))


def _mean(values: Iterable[float | None]) -> float | None:
    present = [each for each in values if each is not None]
    return fmean(present) if present else None


def _cells(row: Row) -> tuple[str, str, str]:
    numbers = {**row["rewards"], "advantage": row["advantage"]}
    lines = [f"{name}: {'None' if value is None else format(value, '.3g')}" for name, value in numbers.items()]
    lines += [f"{name}: {value}" for name, value in row.get("extra", {}).items()]
    completion = row.get("messages") or "\n".join(filter(None, [row.get("reasoning"), row["predict"]]))
    return _as_text(row["prompt"]), _as_text(completion), "\n".join(lines)


def _as_text(content: str | Sequence[Row]) -> str:
    if isinstance(content, str):
        return content
    lines = []
    for entry in content:
        said = entry.get("content")  # TRL's trainers leave messages as the dataset has them.
        parts = [entry.get("reasoning_content")]
        parts += [block.get("text") for block in said] if isinstance(said, list) else [said]
        calls = (call.get("function", call) for call in entry.get("tool_calls") or ())
        parts += [f"{each['name']}({each.get('arguments')})" for each in calls]
        lines.append(f"{entry['role']}: {' '.join(filter(None, parts))}")
    return "\n".join(lines)


def _wrapped(text: str, width: int) -> list[str]:
    """Its first and last lines, with nothing in them that a terminal would obey."""
    lines = [line for each in text.split("\n") for line in textwrap.wrap(printable(each), width)]
    return lines if len(lines) <= _LINES else [*lines[: _LINES // 3], "[...]", *lines[_LINES // 3 + 1 - _LINES :]]
