"""`predict_with_generate` for decoder-only and encoder-decoder models."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedTokenizerBase

from ...data.batches import batch_sources
from ...data.processors.sft import Source
from ...data.tokenizing import stop_token_ids
from ...forward.prompt_cache import PromptCache
from ...forward.runner import ModelRunner
from ...introspection import is_encoder_decoder, rescales_positions, unwrap_peft
from ...kernels.cross_entropy import IGNORE_INDEX
from ...metrics.predictions import PredictionReader
from ...rollouts.generation import Options, complete, longest_completion, prefill_for


class PredictionGenerator:
    """Generates from a batch's prompts alone, with these `options` for `generate`, and returns new tokens alone."""

    def __init__(
        self,
        runner: ModelRunner,
        tokenizer: PreTrainedTokenizerBase | None,
        options: Options,
        device: torch.device,
        warn: Callable[[str], None],
    ) -> None:
        self._warn = warn
        self._runner, self._model, self._tokenizer, self._device = runner, runner.model, tokenizer, device
        self._options = {name: value for name, value in options.items() if value is not None}
        self._cache = prefill_for(runner, self._options)

    @contextmanager
    def keeping_prompts(self, has_backend: bool) -> Iterator[None]:
        """A packed pass inside fills the cache that `generate` starts from, if that computes the same."""
        model = self._model
        # accelerate's autocast, like a backend's, lies around the outer model, and `generate` calls the inner one.
        casts_outside = hasattr(model, "_original_forward") and model is not unwrap_peft(model)
        differs = casts_outside or has_backend or self._runner.in_ring or rescales_positions(model)
        cache = self._cache if isinstance(self._cache, PromptCache) and not differs else None
        with nullcontext() if cache is None else cache.filling(self._runner):
            yield

    def generate(
        self,
        inputs: Mapping[str, Tensor],
        sources: list[Source] | None,
        stock_step: Callable[..., Tensor],
        refuse: Callable[[str], None],
    ) -> tuple[Tensor | None, Tensor | None, dict[str, list[object]]]:
        """The tokens [rows, limit] filled with the pad token, the answers filled with -100, and their records' fields.

        It may `refuse` a batch with a reason. An encoder-decoder's goes to the `stock_step`.
        """
        encoder_decoder, labels, model = is_encoder_decoder(self._model), inputs.get("labels"), self._model
        sources = sources or (batch_sources(inputs, encoder_decoder) if "input_ids" in inputs else [])
        if encoder_decoder:
            tokens = self._decode_from_encoder(inputs, stock_step)
        elif reason := _reason_not_to_generate(inputs, sources):
            refuse(reason)
            complete(model, [], self._device)  # Other processes may be generating with a sharded model.
            return None, None, {}
        else:
            prompts, answers = [each["prompt_ids"] for each in sources], [each["answer_ids"] for each in sources]
            device, options = inputs["input_ids"].device, self._text_stop(sources) | self._options
            stop_ids = [] if self._tokenizer is None else stop_token_ids(self._tokenizer)
            completions = complete(model, prompts, device, stop_ids, prefill=self._cache, **options)
            # One width for all batches, or the stock loop would join them with -100, which no tokenizer decodes.
            tokens = _filled(completions, longest_completion(model, options), self._fill_id(), device)
            labels = None if labels is None else _filled(answers, max(1, *map(len, answers)), IGNORE_INDEX, device)
        return tokens, labels, self._fields(tokens, sources)

    def _decode_from_encoder(self, inputs: Mapping[str, Tensor], stock_step: Callable[..., Tensor]) -> Tensor:
        labels, options = inputs.get("labels"), self._options
        forced = labels is not None and getattr(inputs.get("decoder_input_ids"), "shape", None) == labels.shape
        hidden = {"labels", "decoder_input_ids", "decoder_attention_mask"} if forced else {"labels"}
        tokens = stock_step({name: value for name, value in inputs.items() if name not in hidden}, **options)
        limit = options["max_new_tokens"] + 1 if "max_new_tokens" in options else options.get("max_length", 0)
        return pad(tokens, (0, max(limit - tokens.shape[1], 0)), value=self._fill_id())

    def _fields(self, tokens: Tensor, sources: list[Source]) -> dict[str, list[object]]:
        if self._tokenizer is None or not sources:
            return {}
        read = PredictionReader(self._tokenizer, self._warn)
        records = list(map(read, sources, tokens[:: len(tokens) // len(sources)].tolist()))
        return {name: [record[name] for record in records] for name in records[0]}

    def _text_stop(self, sources: list[Source]) -> dict[str, Any]:
        """The options that stop at a template's terminator if that is ordinary text, not one token."""
        stop, *others = {source["stop"] for source in sources}
        is_text = stop and not others and self._tokenizer is not None and stop not in self._tokenizer.get_added_vocab()
        return {"stop_strings": [stop], "tokenizer": self._tokenizer} if is_text else {}

    def _fill_id(self) -> int:
        sources = (self._tokenizer, self._model.generation_config)
        ids = (getattr(source, name, None) for source in sources for name in ("pad_token_id", "eos_token_id"))
        return next((int(torch.as_tensor(id_).flatten()[0]) for id_ in ids if id_ is not None), 0)


def _reason_not_to_generate(inputs: Mapping[str, Tensor], sources: list[Source]) -> str | None:
    if unusable := sorted(set(inputs) - {"input_ids", "attention_mask", "token_type_ids", "labels"}):
        return f"predict_with_generate supports only padded text prompts, but this batch holds {unusable}."
    if not all(source["prompt_ids"] for source in sources):
        return (
            "predict_with_generate needs a prompt, and a row is labelled from its first token on. Use `prompt` + "
            "`completion` or `messages` rows, or give the prompt's tokens the label -100."
        )
    return None


def _filled(rows: list[list[int]], width: int, value: int, device: torch.device) -> Tensor:
    tensors = (torch.tensor(row, dtype=torch.long) for row in rows)
    return torch.stack([pad(row, (0, width - len(row)), value=value) for row in tensors]).to(device)
