"""Drawing tokens, for each request with random numbers of its own, whichever others share its batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ...data.chat.replies import ReplyReader
from ...host import to_device
from ..types import RolloutRequest, Trajectory
from .base import up_to_stop


class TokenDraws:
    """Draws the next token of any of its `requests`, and keeps the policy's log-probability and entropy there.

    Args:
        penalizes_prompt: Whether the prompt's tokens count as repeated. An encoder's do not.
    """

    def __init__(self, requests: Sequence[RolloutRequest], reader: ReplyReader, penalizes_prompt: bool = True) -> None:
        self._requests, self._reader, self._penalizes_prompt = requests, reader, penalizes_prompt
        self._settings = settings = requests[0]
        self._generators = [np.random.default_rng(each.seed) for each in requests]
        self._filters = LogitsProcessorList()
        self._filters += [TopKLogitsWarper(settings.top_k)] if settings.top_k else []
        self._filters += [TopPLogitsWarper(settings.top_p)] if settings.top_p < 1 else []
        self._filters += [MinPLogitsWarper(settings.min_p)] if settings.min_p else []
        self._seen: Tensor | None = None
        self._steps: list[tuple[Sequence[int], Tensor, Tensor]] = []
        self._room = [each.max_new_tokens for each in requests]
        self._tails: list[list[int]] = [[] for _ in requests]
        self._tail_length = max((len(each.encode()) + 1 for each in settings.stop_strings), default=0)

    def __call__(self, rows: Sequence[int], logits: Tensor) -> Tensor:
        """Scores like `logits` [rows, vocabulary], in which greedy decoding finds these requests' next tokens."""
        log_probs = (logits / self._settings.temperature).log_softmax(-1)
        probabilities = drawn_from = log_probs.exp()
        if self._settings.is_filtered:
            scores = self._penalized(rows, logits) / self._settings.temperature
            drawn_from = self._filters(None, scores).softmax(-1)  # type: ignore[arg-type]
        uniforms = torch.tensor([[self._generators[row].random()] for row in rows], dtype=torch.float32)
        tokens = inverse_cdf(drawn_from, to_device(uniforms, logits.device))
        entropy = -probabilities.mul_(log_probs).nansum(-1)
        self._steps.append((rows, tokens[:, 0], torch.stack([log_probs.gather(1, tokens)[:, 0], entropy], 1)))
        if self._seen is not None:
            self._seen[to_device(torch.tensor(rows), logits.device), tokens[:, 0]] = True
        return probabilities.fill_(-torch.inf).scatter_(1, self._or_stop(rows, tokens), 0.0)

    def trajectories(self) -> list[Trajectory]:
        """What was drawn for each request."""
        found: list[tuple[list[int], list[float], list[float]]] = [([], [], []) for _ in self._requests]
        rows, tokens, numbers = zip(*self._steps, strict=True)
        steps = zip(
            (row for each in rows for row in each), torch.cat(tokens).tolist(), torch.cat(numbers).tolist(), strict=True
        )
        for row, token, (log_prob, entropy) in steps:
            for values, value in zip(found[row], (token, log_prob, entropy), strict=True):
                values.append(value)
        return [up_to_stop(request, self._reader, *each) for request, each in zip(self._requests, found, strict=True)]

    def _penalized(self, rows: Sequence[int], logits: Tensor) -> Tensor:
        if (penalty := self._settings.repetition_penalty) == 1:
            return logits
        if self._seen is None:
            seen = torch.zeros(len(self._requests), logits.shape[1], dtype=torch.bool)
            for row, request in enumerate(self._requests if self._penalizes_prompt else ()):
                seen[row, [token for token in request.prompt.ids if token < logits.shape[1]]] = True
            self._seen = seen.to(logits.device)
        lowered = torch.where(logits < 0, logits * penalty, logits / penalty)
        return torch.where(self._seen[to_device(torch.tensor(rows), logits.device)], lowered, logits)

    def _or_stop(self, rows: Sequence[int], tokens: Tensor) -> Tensor:
        """Only a stop token ends a row in the decoding loop, so one stands in for a last token of any other kind."""
        for row, token in zip(rows, tokens[:, 0].tolist() if self._tail_length else (), strict=False):
            self._tails[row] = tail = [*self._tails[row], token][-self._tail_length :]
            if self._reader.length_to_stop(tail, self._settings.stop_strings) is not None:
                self._room[row] = 0
        for row in rows:
            self._room[row] -= 1
        has_ended = [[self._room[row] <= 0] for row in rows]
        if not self._settings.stop_token_ids or [True] not in has_ended:
            return tokens
        return tokens.masked_fill(to_device(torch.tensor(has_ended), tokens.device), self._settings.stop_token_ids[0])


def inverse_cdf(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """[rows, 1] the tokens at which running sums of `probabilities` [rows, vocabulary] pass `uniforms` [rows, 1]."""
    cumulative = probabilities.cumsum(-1)
    tokens = torch.searchsorted(cumulative, uniforms * cumulative[:, -1:], right=True)
    tokens = tokens.clamp(max=probabilities.shape[1] - 1)
    # Rounding, of a uniform up to 1 or in the sum, can land on a token that the model rules out.
    return torch.where(probabilities.gather(1, tokens) > 0, tokens, probabilities.argmax(-1, keepdim=True))
