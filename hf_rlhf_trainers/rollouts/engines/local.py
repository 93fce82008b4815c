"""Completions drawn from exactly the policy's distribution, each with random numbers of its own."""

from collections.abc import Sequence

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, PreTrainedTokenizerBase

from ...data.chat.replies import ReplyReader
from ...data.tokenizing import stop_token_ids
from ...forward.hooks import overriding
from ...forward.runner import ModelRunner
from ...introspection import decoder_start, id_list, is_encoder_decoder
from ..generation import Options, complete, prefill_for
from ..types import RolloutRequest, Trajectory
from .base import RolloutEngine


class LocalEngine(RolloutEngine):
    """Samples with the `generate` of the very model that is trained. The requests of one call share their settings.

    Top-k, penalties and the like in the model's generation config are left out: they would make the samples those of
    another policy than the one whose log-probabilities are trained.
    """

    matches_trainer = True

    def __init__(self, runner: ModelRunner, tokenizer: PreTrainedTokenizerBase, accelerator: Accelerator) -> None:
        self._runner, self._tokenizer, self._accelerator = runner, tokenizer, accelerator
        self._reader = ReplyReader(tokenizer)

    def generate(self, requests: Sequence[RolloutRequest]) -> list[Trajectory]:
        model, device, (_, _, length, temperature) = self._runner.model, self._accelerator.device, requests[0]
        stops = list({*id_list(model.generation_config.eos_token_id), *stop_token_ids(self._tokenizer)})
        uniforms = torch.from_numpy(np.stack([np.random.default_rng(each.seed).random(length) for each in requests]))
        draws: list[tuple[list[int], _Draw]] = []

        def drawing(rows: list[int]) -> Options:
            draws.append((rows, _Draw(uniforms[rows].float().to(device), temperature)))
            stop = {"stop_strings": [self._reader.stop_text], "tokenizer": self._tokenizer}
            return {"logits_processor": LogitsProcessorList([draws[-1][1]])} | (stop if self._reader.stop_text else {})

        start = {"decoder_start_token_id": decoder_start(model)} if is_encoder_decoder(model) else {}
        # accelerate puts its autocast around the model's `forward` only.
        with overriding(model, generation_config=GenerationConfig(**start)), self._accelerator.autocast():
            prompts, cache = [each.prompt.ids for each in requests], prefill_for(self._runner, {})
            completions = complete(model, prompts, device, stops, drawing, cache, max_new_tokens=length)
        traces = {row: trace for rows, draw in draws for row, trace in zip(rows, draw.traces(), strict=True)}
        trajectories = []
        for row, ids in enumerate(completions):
            length_to_stop = self._reader.length_to_stop(ids)  # `generate` pads a row once it has stopped.
            end, stopped = length_to_stop or len(ids), length_to_stop is not None or ids[-1] in stops
            trajectories.append(
                Trajectory(ids[:end], [True] * end, traces[row][0][:end], stopped, traces[row][1][:end])
            )
        return trajectories


class _Draw(LogitsProcessor):
    """Picks each row's token by inverting its distribution at `uniforms` [rows, steps], for greedy decoding to take."""

    def __init__(self, uniforms: Tensor, temperature: float) -> None:
        self._uniforms, self._temperature = uniforms, temperature
        self._steps: list[Tensor] = []

    def __deepcopy__(self, _memo: object) -> "_Draw":
        return self  # peft copies `generate`'s keywords.

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        # `generate` may run a step past the last before it looks whether to stop.
        uniforms = self._uniforms[:, len(self._steps) % self._uniforms.shape[1], None]
        log_probs = (scores / self._temperature).log_softmax(-1)
        probabilities = log_probs.exp()
        cumulative = probabilities.cumsum(-1)
        tokens = torch.searchsorted(cumulative, uniforms * cumulative[:, -1:], right=True)
        tokens = tokens.clamp(max=scores.shape[1] - 1)
        # Rounding, of a uniform up to 1 or in the sum, can land on a token that the model rules out.
        tokens = torch.where(probabilities.gather(1, tokens) > 0, tokens, scores.argmax(-1, keepdim=True))
        entropy = -probabilities.mul_(log_probs).nansum(-1)
        self._steps.append(torch.stack([log_probs.gather(1, tokens)[:, 0], entropy]))
        return cumulative.fill_(-torch.inf).scatter_(1, tokens, 0.0)

    def traces(self) -> list[list[list[float]]]:
        """For each row, the log-probabilities and the entropies of its steps."""
        return torch.stack(self._steps, dim=-1).transpose(0, 1).tolist()
