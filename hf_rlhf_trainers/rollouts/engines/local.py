"""Completions from the very model that is trained."""

from collections.abc import Sequence

from accelerate import Accelerator
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from ...data.chat.replies import ReplyReader
from ...forward.hooks import overriding
from ...forward.runner import ModelRunner
from ...introspection import decoder_start, is_encoder_decoder
from ..generation import Options, complete, prefill_for
from ..types import RolloutRequest, Trajectory
from .base import RolloutEngine
from .draws import TokenDraws


class LocalEngine(RolloutEngine):
    """Samples with the model's `generate`.

    Top-k, penalties and the like in the model's generation config are left out: they would make the samples those of
    another policy than the one whose log-probabilities are trained, without anyone having asked for that.
    """

    matches_trainer = True

    def __init__(self, runner: ModelRunner, reader: ReplyReader, accelerator: Accelerator) -> None:
        self.runner, self.reader, self.accelerator = runner, reader, accelerator

    def generate(self, requests: Sequence[RolloutRequest]) -> list[Trajectory]:
        model, is_seq2seq = self.runner.model, is_encoder_decoder(self.runner.model)
        draws = TokenDraws(requests, self.reader, penalizes_prompt=not is_seq2seq)

        def drawing(rows: list[int]) -> Options:
            return {"logits_processor": LogitsProcessorList([_Drawing(draws, rows)])}

        start = {"decoder_start_token_id": decoder_start(model)} if is_seq2seq else {}
        prompts, length = [each.prompt.ids for each in requests], max(each.max_new_tokens for each in requests)
        # accelerate puts its autocast around the model's `forward` only.
        with overriding(model, generation_config=GenerationConfig(**start)), self.accelerator.autocast():
            device, cache = self.accelerator.device, prefill_for(self.runner, {})
            complete(model, prompts, device, requests[0].stop_token_ids, drawing, cache, max_new_tokens=length)
        return draws.trajectories()


class _Drawing(LogitsProcessor):
    def __init__(self, draws: TokenDraws, rows: list[int]) -> None:
        self._draws, self._rows = draws, rows

    def __deepcopy__(self, _memo: object) -> "_Drawing":
        return self  # peft copies `generate`'s keywords.

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return self._draws(self._rows, scores)
