"""`predict_with_generate` for decoder-only and encoder-decoder models."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

from ...data.batches import batch_sources
from ...data.processors.sft import Source
from ...data.tokenizing import stop_token_ids
from ...forward.prompt_cache import PromptCache
from ...introspection import is_encoder_decoder, rescales_positions, unwrap_peft
from ...kernels.cross_entropy import IGNORE_INDEX
from ...rollouts.generation import complete, longest_completion, prompt_cache_for
from .fast_path import FastPathMixin
from .loaders import LoadersMixin
from .predictions import Rows


class PredictWithGenerateMixin(FastPathMixin, LoadersMixin, Seq2SeqTrainer):
    """Generates from prompts alone, and returns new tokens alone."""

    def __init__(self, **arguments: Any) -> None:
        self._gen_kwargs: dict[str, Any] = {}
        self._outer_options: dict[str, Any] = {}
        self._only_for_own_metrics = False  # The stock class would not generate at all.
        super().__init__(**arguments)

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **gen_kwargs: Any,
    ) -> dict[str, float]:
        """Evaluate as `Seq2SeqTrainer` does; `gen_kwargs` go to `generate`, for each set of a dict of sets too."""
        outer = self._outer_options
        self._outer_options = options = self._with_length_limit({**outer, **gen_kwargs})
        try:
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix, **options)
        finally:
            self._outer_options = outer

    def predict(
        self,
        test_dataset: Any,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "test",
        **gen_kwargs: Any,
    ) -> Any:
        """Predict as `Seq2SeqTrainer` does; `gen_kwargs` go to `generate`."""
        return super().predict(test_dataset, ignore_keys, metric_key_prefix, **self._with_length_limit(gen_kwargs))

    def evaluation_loop(
        self, dataloader: Any, description: str, prediction_loss_only: bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Run the stock loop, generating even without `compute_metrics`, since there are built-in metrics."""
        # `Seq2SeqTrainer` keeps the rows that fill up the last batch. In one process that only makes a short last
        # batch count as a whole one in the loss, which a script written for that class goes on getting.
        ours = isinstance(self.args, self._arguments_class)
        if ours or not isinstance(self.args, Seq2SeqTrainingArguments) or self.accelerator.num_processes > 1:
            self.gather_function = self.accelerator.gather_for_metrics
        self._only_for_own_metrics = bool(prediction_loss_only)
        prediction_loss_only = None if self.args.predict_with_generate else prediction_loss_only
        return super().evaluation_loop(dataloader, description, prediction_loss_only, *args, **kwargs)

    def _with_length_limit(self, options: dict[str, Any]) -> dict[str, Any]:
        if self.args.max_new_tokens is None or options.get("max_length") or options.get("max_new_tokens"):
            return options
        return {**options, "max_new_tokens": self.args.max_new_tokens}

    @contextmanager
    def _keeping_prompts(self, model: nn.Module, options: dict[str, Any]) -> Iterator[PromptCache | None]:
        """On the fast path a cache for `_generate`, which a packed pass inside fills if it computes the same."""
        is_fast = not is_encoder_decoder(self.model) and self._model_path(model).fast
        cache = prompt_cache_for(self.model, options or self._gen_kwargs) if is_fast else None
        # accelerate's autocast, like an engine's, lies around the outer model, and `generate` calls the inner one.
        casts_outside = hasattr(self.model, "_original_forward") and self.model is not unwrap_peft(self.model)
        differs = casts_outside or self._has_engine or self._ring_group is not None or rescales_positions(self.model)
        with nullcontext() if cache is None or differs else self._runner.filling(cache):
            yield cache

    def _generate(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        sources: list[Source] | None,
        options: dict[str, Any],
        cache: PromptCache | None,
    ) -> tuple[Tensor | None, Tensor | None, Rows]:
        """Return predictions [rows, limit] filled with the pad token, answers filled with -100, and their texts."""
        options = {name: value for name, value in (options or self._gen_kwargs).items() if value is not None}
        encoder_decoder, labels = is_encoder_decoder(self.model), inputs.get("labels")
        sources = sources or (batch_sources(inputs, encoder_decoder) if "input_ids" in inputs else [])
        if encoder_decoder:
            tokens = self._decode_from_encoder(model, inputs, options)
        elif obstacle := _obstacle(inputs, sources):
            if not self._only_for_own_metrics:
                raise ValueError(obstacle)
            self.warning_once(f"Such batches are left out of ROUGE and BLEU: {obstacle}")
            complete(self.model, [], self.args.device)  # Other processes may be generating with a sharded model.
            return None, None, []
        else:
            prompts, answers = ([source[part] for source in sources] for part in ("prompt_ids", "answer_ids"))
            device = inputs["input_ids"].device
            options = self._text_stop(sources) | options
            completions = complete(self.model, prompts, device, self._stop_ids, prompt_cache=cache, **options)
            # One width for all batches, or the stock loop would join them with -100, which no tokenizer decodes.
            tokens = _filled(completions, longest_completion(self.model, options), self._fill_id(), device)
            labels = None if labels is None else _filled(answers, max(1, *map(len, answers)), IGNORE_INDEX, device)
        texts = self._texts(tokens, sources) if sources and self._tokenizer is not None else []
        return (None, None, texts) if self._only_for_own_metrics else (tokens, labels, texts)

    def _decode_from_encoder(self, model: nn.Module, inputs: dict[str, Any], options: dict[str, Any]) -> Tensor:
        labels = inputs.get("labels")
        forced = labels is not None and getattr(inputs.get("decoder_input_ids"), "shape", None) == labels.shape
        hidden = {"labels", "decoder_input_ids", "decoder_attention_mask"} if forced else {"labels"}
        prompts_only = {name: value for name, value in inputs.items() if name not in hidden}
        _, tokens, _ = Seq2SeqTrainer.prediction_step(self, model, prompts_only, False, **options)
        limit = options["max_new_tokens"] + 1 if "max_new_tokens" in options else options.get("max_length", 0)
        return pad(tokens, (0, max(limit - tokens.shape[1], 0)), value=self._fill_id())

    def _texts(self, tokens: Tensor, sources: list[Source]) -> Rows:
        def text(written: str | None, ids: list[int]) -> str:
            options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
            return self._tokenizer.decode(ids, **options) if written is None else written

        first_of_each_row = tokens[:: len(tokens) // len(sources)].tolist()
        return [
            {
                "prompt": text(source["prompt"], source["prompt_ids"]),
                "predict": text(None, ids).partition(source["stop"])[0] if source["stop"] else text(None, ids),
                "label": text(source["label"], source["answer_ids"]),
            }
            for source, ids in zip(sources, first_of_each_row, strict=True)
        ]

    def _text_stop(self, sources: list[Source]) -> dict[str, Any]:
        """The options that stop at a template's terminator if that is ordinary text, not one token."""
        stop, *others = {source["stop"] for source in sources}
        is_text = stop and not others and stop not in self._tokenizer.get_added_vocab()
        return {"stop_strings": [stop], "tokenizer": self._tokenizer} if is_text else {}

    @cached_property
    def _stop_ids(self) -> list[int]:
        return [] if self._tokenizer is None else stop_token_ids(self._tokenizer)

    def _fill_id(self) -> int:
        sources = (self._tokenizer, self.model.generation_config)
        ids = (getattr(source, name, None) for source in sources for name in ("pad_token_id", "eos_token_id"))
        return next((int(torch.as_tensor(id_).flatten()[0]) for id_ in ids if id_ is not None), 0)


def _obstacle(inputs: dict[str, Any], sources: list[Source]) -> str | None:
    """Why a decoder cannot generate from this batch, or None."""
    if unusable := sorted(set(inputs) - {"input_ids", "attention_mask", "token_type_ids", "labels"}):
        return f"predict_with_generate takes padded text prompts, and this batch holds {unusable}."
    if not all(source["prompt_ids"] for source in sources):
        return (
            "predict_with_generate needs a prompt, and a row is labelled from its first token on. Use `prompt` + "
            "`completion` or `messages` rows, or give the prompt's tokens the label -100."
        )
    return None


def _filled(rows: list[list[int]], width: int, value: int, device: torch.device) -> Tensor:
    tensors = (torch.tensor(row, dtype=torch.long) for row in rows)
    return torch.stack([pad(row, (0, width - len(row)), value=value) for row in tensors]).to(device)
