"""`predict_with_generate` for decoder-only and encoder-decoder models."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

from ...data.batches import prompts_and_answers
from ...losses.cross_entropy import IGNORE
from ...models.anatomy import is_encoder_decoder
from ...rollouts.generation import complete, longest_completion


class GenerationMixin(Seq2SeqTrainer):
    """Generates from prompts alone, and returns new tokens alone."""

    _arguments_class: type
    _outer_options: dict[str, Any] | None = None

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **gen_kwargs: Any,
    ) -> dict[str, float]:
        """Evaluate as `Seq2SeqTrainer` does; `gen_kwargs` go to `generate`, for each set of a dict of sets too."""
        outer = self._outer_options
        self._outer_options = options = self._with_length_limit({**(outer or {}), **gen_kwargs})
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
        prediction_loss_only = None if self.args.predict_with_generate else prediction_loss_only
        return super().evaluation_loop(dataloader, description, prediction_loss_only, *args, **kwargs)

    def _with_length_limit(self, options: dict[str, Any]) -> dict[str, Any]:
        if self.args.max_new_tokens is None or options.get("max_length") or options.get("max_new_tokens"):
            return options
        return {**options, "max_new_tokens": self.args.max_new_tokens}

    def _generate(
        self, model: nn.Module, inputs: dict[str, Any], stop_ids: Sequence[int], options: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None]:
        """Return the predictions [rows, limit], filled with the pad token, and the answers, filled with -100."""
        options = {
            key: value for key, value in (options or getattr(self, "_gen_kwargs", {})).items() if value is not None
        }
        labels = inputs.get("labels")
        if is_encoder_decoder(self.model):
            forced = labels is not None and getattr(inputs.get("decoder_input_ids"), "shape", None) == labels.shape
            hidden = {"labels", "decoder_input_ids", "decoder_attention_mask"} if forced else {"labels"}
            prompts_only = {name: value for name, value in inputs.items() if name not in hidden}
            _, tokens, _ = Seq2SeqTrainer.prediction_step(self, model, prompts_only, False, **options)
            limit = options["max_new_tokens"] + 1 if "max_new_tokens" in options else options.get("max_length", 0)
            return self._pad_tensors_to_max_len(tokens, max(limit, tokens.shape[1])), labels

        if unusable := sorted(set(inputs) - {"input_ids", "attention_mask", "token_type_ids", "labels"}):
            raise ValueError(f"predict_with_generate takes padded text prompts, and this batch holds {unusable}.")
        prompts, answers = prompts_and_answers(inputs, encoder_decoder=False)
        if not all(prompts):
            raise ValueError(
                "predict_with_generate needs a prompt, and a row is labelled from its first token on. Use `prompt` + "
                "`completion` or `messages` rows, or give the prompt's tokens the label -100."
            )
        device = inputs["input_ids"].device
        completions = complete(self.model, prompts, device, stop_ids, **options)
        # One width for all batches, or the stock loop would join them with -100, which no tokenizer decodes.
        tokens = _filled(completions, longest_completion(self.model, options), self._fill_id(), device)
        return tokens, None if labels is None else _filled(answers, max(1, *map(len, answers)), IGNORE, device)

    def _fill_id(self) -> int:
        sources = (self.processing_class, getattr(self.data_collator, "tokenizer", None), self.model.generation_config)
        ids = (getattr(source, name, None) for source in sources for name in ("pad_token_id", "eos_token_id"))
        return next((int(torch.as_tensor(id_).flatten()[0]) for id_ in ids if id_ is not None), 0)


def _filled(rows: list[list[int]], width: int, value: int, device: torch.device) -> Tensor:
    tensors = (torch.tensor(row, dtype=torch.long) for row in rows)
    return torch.stack([pad(row, (0, width - len(row)), value=value) for row in tensors]).to(device)
