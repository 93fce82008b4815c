"""Sampling as TRL does it: one stock `generate` for all of a process's prompts, on torch's own random numbers.

The same seed therefore gives the same tokens. A prompt is still computed once for all its completions.
"""

from collections.abc import Sequence

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, PreTrainedTokenizerBase

from ..forward.runner import ModelRunner
from ..introspection import id_list
from ..rollouts.engines.base import RolloutEngine
from ..rollouts.generation import Options, complete, prefill_for
from ..rollouts.types import RolloutRequest, Trajectory
from ..trainers.arguments import OnlineArguments, keywords

_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "cache_implementation")
# Under these settings a script's logits processor sees the model's own logits, one step at a time.
_LEAVE_LOGITS = {*_FIELDS, "do_sample", "max_new_tokens", "max_length", "use_cache", "disable_compile"}
_LEAVE_LOGITS |= {"bos_token_id", "eos_token_id", "pad_token_id", "output_attentions", "output_hidden_states"}


def check_generation_kwargs(args: OnlineArguments) -> None:
    """Raise for a keyword that a `GenerationConfig` would store and `generate` would never read."""
    if unknown := keywords(args, "generation_kwargs").keys() - vars(GenerationConfig()).keys():
        raise ValueError(f"generation_kwargs has {min(unknown)}, which is not a field of GenerationConfig.")


def sampling_config(
    args: OnlineArguments, tokenizer: PreTrainedTokenizerBase, stop_ids: list[int], suppressed: list[int]
) -> GenerationConfig:
    """What the config asks for. Where this has None, `generate` takes the model's own setting."""
    settings = {name: getattr(args, name, None) for name in _FIELDS}
    settings |= {"max_new_tokens": args.max_completion_length, "do_sample": True, "disable_compile": True}
    settings |= {"bos_token_id": tokenizer.bos_token_id, "pad_token_id": tokenizer.pad_token_id}
    settings |= {"eos_token_id": stop_ids, "suppress_tokens": suppressed or None}
    return GenerationConfig(**settings | keywords(args, "generation_kwargs"))


class StockEngine(RolloutEngine):
    """Samples with the model's `generate` under any `config`.

    Args:
        keeps_numbers: Keep log-probabilities and entropies if the config allows, which spares the trainer a pass.
    """

    queues_requests = True

    def __init__(
        self, runner: ModelRunner, config: GenerationConfig, accelerator: Accelerator, keeps_numbers: bool
    ) -> None:
        self._runner, self._options, self._accelerator = runner, _set_fields(config), accelerator
        in_effect = _set_fields(runner.model.generation_config) | self._options
        is_plain = in_effect.keys() <= _LEAVE_LOGITS and in_effect.get("repetition_penalty", 1) == 1
        self.matches_trainer = keeps_numbers and is_plain

    def generate(self, requests: Sequence[RolloutRequest]) -> list[Trajectory]:
        recorders: list[_Recorder] = []

        def recording(rows: list[int]) -> Options:
            recorders.append(_Recorder(rows, requests[0].temperature))
            return {"logits_processor": LogitsProcessorList(recorders[-1:])} if self.matches_trainer else {}

        model, device, prompts = self._runner.model, self._accelerator.device, [each.prompt.ids for each in requests]
        options = self._options | {"max_new_tokens": max(each.max_new_tokens for each in requests)}
        with self._accelerator.autocast():  # accelerate puts its own around the model's `forward` only.
            prefill = prefill_for(self._runner, options)
            completions = complete(model, prompts, device, (), recording, prefill, beyond_context=True, **options)
        numbers = {row: each for recorder in recorders for row, each in recorder.finish(completions).items()}
        self.matches_trainer &= len(numbers) == len(requests)  # A script may have replaced `generate`.

        trajectories, stop_ids = [], id_list(options.get("eos_token_id"))
        for row, request in enumerate(requests):
            ids = completions[row][: request.max_new_tokens]
            logprobs, entropy = (each[: len(ids)] for each in numbers.get(row, [[0.0] * len(ids)] * 2))
            trajectories.append(Trajectory(ids, [True] * len(ids), logprobs, ids[-1] in stop_ids, entropy))
        return trajectories


class _Recorder(LogitsProcessor):
    """Keeps each step's entropy, and the log-probability of the token that the next step shows to have been drawn."""

    def __init__(self, rows: list[int], temperature: float) -> None:
        self._rows, self._temperature = rows, temperature
        self._steps: list[Tensor] = []
        self._latest: Tensor | None = None

    def __deepcopy__(self, _memo: object) -> "_Recorder":
        return self  # peft copies `generate`'s keywords.

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._keep(input_ids[:, -1:])
        self._latest = (scores / self._temperature).log_softmax(-1)
        return scores

    def finish(self, completions: list[list[int]]) -> dict[int, list[list[float]]]:
        """For each of its rows, the log-probabilities and the entropies of all steps."""
        self._keep(torch.tensor([completions[row][-1:] for row in self._rows]))
        return dict(zip(self._rows, torch.stack(self._steps, -1).tolist(), strict=True)) if self._steps else {}

    def _keep(self, tokens: Tensor) -> None:
        if (log_probs := self._latest) is not None:
            entropy = -(log_probs.exp() * log_probs).nansum(-1, keepdim=True)
            self._steps.append(torch.cat([log_probs.gather(1, tokens.to(log_probs.device)), entropy], 1))


def _set_fields(config: GenerationConfig) -> Options:
    fields = ((name, value) for name, value in vars(config).items() if value is not None)
    return {name: value for name, value in fields if not name.startswith(("_", "transformers_version"))}
