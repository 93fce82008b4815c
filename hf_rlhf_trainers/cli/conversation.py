"""A conversation with a saved language model, rendered and generated as in `hf-rlhf predict`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase, StoppingCriteriaList
from transformers.generation import BaseStreamer

from ..data.chat.messages import Message, message
from ..data.chat.replies import ReplyReader
from ..data.processors.sft import SOURCE_COLUMN, SFTProcessor, Source
from ..data.records import Content
from ..data.tokenizing import stop_token_ids
from ..introspection import Model, context_length, id_list, is_encoder_decoder, row_limits
from ..metrics.predictions import PredictionReader
from ..rollouts.generation import Options, complete, completion_limit, setting


@dataclass(frozen=True)
class Exchange:
    """The `prompt` that the model was given, its `response`, and whether Ctrl-C stopped that response."""

    prompt: Content
    response: Content
    is_interrupted: bool


class Conversation:
    """Answers one message after another, and keeps the history.

    Args:
        options: Keywords for `generate`.
        notify: Tells the user when a prompt or an answer was shortened.
        max_length: The most tokens in a prompt, if that is less than the model's context.
        template_options: Keywords for the chat template.
        raw: Whether each message is a whole prompt, with no chat template and no history.

    Attributes:
        history: The user's and the model's messages so far.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: PreTrainedTokenizerBase,
        options: Options,
        notify: Callable[[str], None],
        *,
        max_length: int | None = None,
        system_prompt: str | None = None,
        template_options: dict[str, object] | None = None,
        raw: bool = False,
    ) -> None:
        self.history: list[Message] = []
        self._model, self._notify, self._raw, self._template_options = model, notify, raw, template_options
        self._system = [message("system", system_prompt)] if system_prompt else []
        self._is_seq2seq = is_encoder_decoder(model)
        self._max_length = min(filter(None, (max_length, context_length(model, tokenizer))), default=None)
        limits = row_limits(model, tokenizer, self._max_length)
        self._processor = SFTProcessor(tokenizer, limits, encoder_decoder=self._is_seq2seq, training=False)
        self._encode("?" if raw else [*self._system, message("user", "?")])  # It may give the tokenizer a template.
        self._reader, self._read = ReplyReader(tokenizer), PredictionReader(tokenizer, notify)
        self._stop_ids = [*id_list(model.generation_config.eos_token_id), *stop_token_ids(tokenizer)]
        stop_strings = setting(model, options, "stop_strings") or ()
        self._stop_strings = [stop_strings] if isinstance(stop_strings, str) else stop_strings
        self._max_new_tokens = completion_limit(model, options, [0])
        self._options = options | {"max_new_tokens": self._max_new_tokens, "stop_strings": None}

    def answer(self, text: str, write: Callable[[str], None]) -> Exchange:
        """Pass the answer to `write` piece by piece, and then a line break. Ctrl-C ends the answer early."""
        prompt, source = self._prompt(text)
        streamer = _Streamer(lambda ids: self._text(source, ids), source["stop"] or "", write)
        is_interrupted = True
        with suppress(KeyboardInterrupt):
            streamer.ids, is_interrupted = self._generate(source["prompt_ids"], streamer), False
        streamer.finish()
        ids = streamer.ids
        if not (is_interrupted or ids[-1] in self._stop_ids or self._has_stop_string(ids)):
            cause = "--max_new_tokens" if len(ids) == self._max_new_tokens else "the end of the model's context"
            self._notify(f"The answer was cut off after {len(ids):,} tokens, by {cause}.")
        if self._raw:
            return Exchange(prompt, self._text(source, ids), is_interrupted)
        reply = self._read(source, ids)["message"]
        self.history += [message("user", text), reply]
        return Exchange(prompt, [reply], is_interrupted)

    def _prompt(self, text: str) -> tuple[Content, Source]:
        """The prompt for a new message. The oldest exchanges leave the history until an answer has room."""
        limit, forgotten = self._max_length, 0
        while True:
            prompt: Content = text if self._raw else [*self._system, *self.history, message("user", text)]
            source, length = self._encode(prompt)
            if not (self.history and limit and length + self._room(limit) > limit):
                break
            del self.history[:2]
            forgotten += 2
        if forgotten:
            self._notify(
                f"The conversation has outgrown the context of {limit:,} tokens, so its {forgotten} oldest messages "
                "were dropped."
            )
        if (kept := len(source["prompt_ids"])) < length:
            self._notify(
                f"The prompt has {length:,} tokens, which is too long for the context of {limit:,}, so the model reads "
                f"only the last {kept:,}."
            )
        return prompt, source

    def _room(self, limit: int) -> int:
        return 1 if self._is_seq2seq else max(min(self._max_new_tokens, limit // 4), 1)

    def _encode(self, prompt: Content) -> tuple[Source, int]:
        """What to generate from, and the prompt's length before any cut."""
        encoded = self._processor({"prompt": prompt, "chat_template_kwargs": self._template_options})
        return encoded.row[SOURCE_COLUMN], encoded.lengths[0]

    def _generate(self, prompt: list[int], streamer: "_Streamer") -> list[int]:
        def is_done(rows: Tensor, _scores: object, **_: object) -> Tensor:
            answers = rows[:, 1 if self._is_seq2seq else len(prompt) :].tolist()
            return torch.tensor(list(map(self._has_stop_string, answers)), device=rows.device)

        options: Options = self._options | {"stopping_criteria": StoppingCriteriaList([is_done])}
        if setting(self._model, options, "num_beams") in (None, 1):  # Beam search has no answer until it ends.
            options["streamer"] = streamer
        return complete(self._model, [prompt], self._model.device, self._stop_ids, **options)[0]

    def _has_stop_string(self, ids: list[int]) -> bool:
        return self._reader.length_to_stop(ids, self._stop_strings) is not None

    def _text(self, source: Source, ids: list[int]) -> str:
        if self._raw:
            return self._reader.continuation(() if self._is_seq2seq else source["prompt_ids"], ids)
        return self._reader.text(ids).partition(stop)[0] if (stop := source["stop"]) else self._reader.text(ids)


class _Streamer(BaseStreamer):
    """Writes an answer as it grows. `TextStreamer` would also write the chat template's end of turn.

    Attributes:
        ids: The answer's tokens so far.
    """

    def __init__(self, decode: Callable[[list[int]], str], terminator: str, write: Callable[[str], None]) -> None:
        self.ids: list[int] = []
        self._decode, self._terminator, self._write = decode, terminator, write
        self._is_prompt, self._written = True, 0

    def put(self, value: Tensor) -> None:
        """Take new tokens, holding back half a character, and text that may turn out to be the end of turn."""
        if self._is_prompt:
            self._is_prompt = False
            return
        self.ids += value.flatten().tolist()
        text = self._decode(self.ids).rstrip("\ufffd")
        held = max((size for size in range(len(self._terminator)) if text.endswith(self._terminator[:size])), default=0)
        self._write_new(text[: len(text) - held])

    def end(self) -> None:
        """`generate` does not call this after Ctrl-C, so `finish` does the work."""

    def finish(self) -> None:
        """Write what was held back, and end the line."""
        self._write_new(self._decode(self.ids))
        self._write("\n")

    def _write_new(self, text: str) -> None:
        if new := text[self._written :]:
            self._written = len(text)
            self._write(new)

    def __deepcopy__(self, _memo: object) -> Self:
        return self  # peft copies the keywords of `generate`.
