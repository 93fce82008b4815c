"""Completions drawn from exactly the policy's distribution, each with random numbers of its own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from ..data.processors.prompt import Prompt
from ..data.records import Content
from ..data.tokenizing import stop_token_ids
from ..forward.actions import TokenOutputs
from ..forward.hooks import last_hidden_state
from ..introspection import decoder_start, id_list, is_encoder_decoder, unwrap_peft
from .generation import complete, prompt_cache_for


class Episode(NamedTuple):
    """A prompt and one completion.

    Attributes:
        prompt: The prompt.
        ids: The completion's tokens, with its stop token if it has one.
        text: Its text, without special tokens.
        has_stopped: Whether it ended by itself, and not at the length limit.
        joint: What goes between a prompt and this text to make one text of them. An encoder-decoder writes no space.
    """

    prompt: Prompt
    ids: list[int]
    text: str
    has_stopped: bool
    joint: str = ""

    @property
    def completion(self) -> Content:
        """The completion in the prompt's form: text, or one message in a list."""
        return self.text if isinstance(self.prompt.content, str) else [{"role": "assistant", "content": self.text}]

    @property
    def whole(self) -> Content:
        """The prompt with its completion."""
        prompt = self.prompt.content
        if not isinstance(prompt, str):
            return [*prompt, {"role": "assistant", "content": self.text}]
        return prompt + ("" if prompt[-1:].isspace() else self.joint) + self.text


def sample(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Prompt],
    seeds: Sequence[Sequence[int]],
    max_new_tokens: int,
    temperature: float,
    device: torch.device,
    fast_path: bool = False,
    keep_states: bool = False,
) -> tuple[list[Episode], TokenOutputs]:
    """Draw one completion for each prompt. Its seed decides it, and not the batch or the process that it is in.

    Top-k, penalties and the like in the model's generation config are left out: they would make the samples those of
    another policy than the one whose log-probabilities are trained.

    Returns:
        The episodes, and their `TokenOutputs` as generation saw them. Unless `keep_states`, their states have width 0.
    """
    stops = list({*id_list(model.generation_config.eos_token_id), *stop_token_ids(tokenizer)})
    uniforms = torch.from_numpy(np.stack([np.random.default_rng(seed).random(max_new_tokens) for seed in seeds]))

    draws: list[tuple[list[int], _Draw]] = []

    def drawing(rows: list[int]) -> dict[str, Any]:
        draws.append((rows, _Draw(uniforms[rows].float().to(device), temperature, read_states)))
        return {"logits_processor": LogitsProcessorList([draws[-1][1]])}

    reading = last_hidden_state(unwrap_peft(model)) if keep_states else nullcontext()
    with _plain_generation_config(model), reading as read_states:
        cache = prompt_cache_for(model, {}) if fast_path else None
        completions = complete(
            model, [each.ids for each in prompts], device, stops, drawing, cache, max_new_tokens=max_new_tokens
        )
    pairs, joint = zip(prompts, completions, strict=True), " " if is_encoder_decoder(model) else ""
    episodes = [
        Episode(prompt, ids, _text(model, tokenizer, prompt, ids, stops), ids[-1] in stops, joint)
        for prompt, ids in pairs
    ]

    traces = {row: trace for rows, draw in draws for row, trace in zip(rows, draw.traces(), strict=True)}
    seen = ([each[: len(ids)] for each in traces[row]] for row, ids in enumerate(completions))
    lengths = torch.tensor([[len(ids)] for ids in completions], device=device)
    mask = torch.arange(int(lengths.max()), device=device) < lengths
    return episodes, TokenOutputs(mask, *map(torch.cat, zip(*seen, strict=True)))


class _Draw(LogitsProcessor):
    """Picks each row's token by inverting its distribution at `uniforms` [rows, steps], for greedy decoding to take."""

    def __init__(self, uniforms: Tensor, temperature: float, read_states: Callable[[], Tensor] | None) -> None:
        self._uniforms, self._temperature, self._read_states = uniforms, temperature, read_states
        self._steps: list[tuple[Tensor, ...]] = []

    def __deepcopy__(self, _memo: Any) -> "_Draw":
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
        states = scores.new_empty(len(scores), 0) if self._read_states is None else self._read_states()[:, -1].clone()
        self._steps.append((tokens[:, 0], log_probs.gather(1, tokens)[:, 0], entropy, states))
        return cumulative.fill_(-torch.inf).scatter_(1, tokens, 0.0)

    def traces(self) -> Iterator[tuple[Tensor, ...]]:
        """For each row, the token, its log-probability, the entropy and the final state of every step."""
        return zip(*(torch.stack(each, dim=1) for each in zip(*self._steps, strict=True)), strict=True)


@contextmanager
def _plain_generation_config(model: Any) -> Iterator[None]:
    own = model.generation_config
    start = {"decoder_start_token_id": decoder_start(model)} if is_encoder_decoder(model) else {}
    model.generation_config = GenerationConfig(**start)
    try:
        yield
    finally:
        model.generation_config = own


def _text(model: Any, tokenizer: Any, prompt: Prompt, ids: list[int], stops: list[int]) -> str:
    def decode(ids: list[int]) -> str:
        known = [token for token in ids if token < len(tokenizer)]  # A model may have more embeddings than tokens.
        return tokenizer.decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    ids = ids[:-1] if ids[-1] in stops else ids
    if isinstance(prompt.content, str) and not is_encoder_decoder(model):
        # On its own, SentencePiece would drop the space that joins a completion to its prompt.
        before, joined = decode(prompt.ids[-4:]), decode(prompt.ids[-4:] + ids)
        if joined.startswith(before):
            return joined.removeprefix(before)
    return decode(ids)
