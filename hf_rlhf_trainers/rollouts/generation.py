"""Batched generation that gives what each prompt gives on its own."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from transformers.generation import GenerationMode

from ..data.collators import SFTDataCollator
from ..distributed.collectives import equal_passes
from ..distributed.sharding import has_shards
from ..forward.decoding import weights_first
from ..forward.paths import Strategy
from ..forward.prompt_cache import PromptCache
from ..forward.runner import ModelRunner
from ..forward.shared_prefill import prefill_fallback_reason, shared_prefill
from ..introspection import (
    Model,
    context_length,
    id_list,
    is_encoder_decoder,
    row_limits,
    text_config,
    unwrap_peft,
    virtual_tokens,
)
from ..packing.padding import left_padded

Options = dict[str, Any]
"""Keywords for `generate`."""

# Their state takes in masked tokens too. Only older releases of transformers mark them, as `_is_stateful`.
_REMEMBER_PADDING = ("recurrent_gemma", "xlstm")
DEFAULT_NEW_TOKENS = 256
# Any other keyword that is no field of a generation config may change what the model makes of a prompt.
_OPTIONS_BESIDE_THE_MODEL = {"generation_config", "logits_processor", "stopping_criteria", "synced_gpus", "tokenizer"}


def complete(
    model: Model,
    prompts: Sequence[list[int]],
    device: torch.device,
    stop_ids: Sequence[int] = (),
    row_options: Callable[[list[int]], Options] = lambda _rows: {},
    prefill: PromptCache | ModelRunner | None = None,
    beyond_context: bool = False,
    **options: Any,
) -> list[list[int]]:
    """Return the new tokens for each prompt, up to and including its stop token.

    Args:
        model: A language model. If it is sharded, every process must call this.
        prompts: Token ids, without padding.
        device: Where the model takes its input.
        stop_ids: Tokens that end a completion, besides the generation config's. `eos_token_id` overrides both.
        row_options: More options for a call of `generate`, given the indices of the prompts that it takes.
        prefill: From `prefill_for`, to compute once what the prompts share.
        beyond_context: Go on past the model's context, if its positions are rotary and so have no end.
        **options: Passed to `generate`. `max_length` counts a row's own prompt, never its padding.
    """
    if setting(model, options, "num_return_sequences") not in (None, 1):
        raise ValueError("Predictions hold one completion for each prompt, so num_return_sequences must be 1.")
    is_seq2seq = is_encoder_decoder(model)
    context = row_limits(model, None, None).positions if beyond_context else context_length(model)
    budgets = [_budget(model, options, 1 if is_seq2seq else len(prompt), context) for prompt in prompts]
    stops = id_list(setting(model, options, "eos_token_id"))
    stops = list(dict.fromkeys(stops if "eos_token_id" in options else [*stops, *stop_ids]))
    pad_id = stops[0] if stops else setting(model, options, "pad_token_id")
    options = {"use_cache": True, **options, "eos_token_id": stops or None, "pad_token_id": pad_id, "max_length": None}
    if getattr(text_config(model), "output_router_logits", False):
        options["output_router_logits"] = False  # The balancing loss that it switches on fails with a cache.
    options["synced_gpus"] = is_seq2seq and has_shards(model)  # One call in each process, and no position to overrun.

    batches: dict[int, list[int]] = {}
    together = is_seq2seq or _can_batch(model, options, prompts, budgets, context)
    alone = model.config.model_type == "rwkv"  # Its cached step mixes the rows of a batch.
    for row, prompt in enumerate(prompts):  # Prompts of one length need no padding.
        batches.setdefault(row if alone else 0 if together else len(prompt), []).append(row)
    completions: dict[int, list[int]] = {}
    if is_seq2seq and has_shards(model):
        prefill = None  # Its test would be one more call, which every process would have to make.
    with nullcontext() if is_seq2seq else _in_step_with_other_processes(model, device):
        for rows in batches.values():
            settings = {**options, **row_options(rows), "max_new_tokens": max(budgets[row] for row in rows)}
            batch = [prompts[row] for row in rows]
            if isinstance(prefill, PromptCache):
                settings |= prefill.option(batch, device)
            sharing = shared_prefill(model, batch) if _shares(prefill, batch, device) else nullcontext()
            with sharing, weights_first(model):
                completions.update(zip(rows, _generate(model, batch, device, settings), strict=True))
    return [_up_to_stop(completions[row][:budget], stops) for row, budget in enumerate(budgets)]


def prefill_for(runner: ModelRunner, options: Options) -> PromptCache | ModelRunner | None:
    """How prompts can share work, if `generate` would add one token at a time to its usual cache.

    That is a cache that a packed pass fills; or for other models their runner, under which equal prompts run once.
    """
    model, strategy = runner.model, runner.tested_path.strategy
    if strategy.caution >= Strategy.PADDED.caution:
        return None
    config = copy.copy(model.generation_config)
    vars(config).update({name: setting(model, options, name) for name in vars(config)})
    if options.keys() - vars(config).keys() - _OPTIONS_BESIDE_THE_MODEL or options.get("use_cache") is False:
        return None
    # `generate` takes "hybrid" for its usual cache.
    if config.cache_implementation not in (None, "hybrid") or config.prefill_chunk_size or config.token_healing:
        return None
    if config.get_generation_mode() not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        return None
    return PromptCache(model, runner.prunable) if strategy == Strategy.PACKED and PromptCache.suits(model) else runner


def _shares(runner: object, prompts: list[list[int]], device: torch.device) -> bool:
    """Whether some `prompts` are equal, and the model is known to give the same from a copy of their state."""
    if not isinstance(runner, ModelRunner) or len(set(map(tuple, prompts))) == len(prompts):
        return False
    if runner.prefill_reason is None:
        runner.prefill_reason = prefill_fallback_reason(runner.model, device)
        if runner.prefill_reason:
            runner.warn(
                "Generation computes a prompt again for each of its samples, which is slower, because "
                f"{runner.prefill_reason}."
            )
    return not runner.prefill_reason


def longest_completion(model: Model, options: Options) -> int:
    """No completion under these options is longer than this."""
    return _budget(model, options, 0, context_length(model))


def completion_limit(model: Model, options: Options, prompt: Sequence[int]) -> int:
    """The most tokens that `complete` adds to this prompt. It raises if there is no room for any."""
    return _budget(model, options, 1 if is_encoder_decoder(model) else len(prompt), context_length(model))


def setting(model: Model, options: Options, name: str) -> Any:
    """The value that `generate` would use: the option, or the given generation config's, or the model's."""
    configs = (options.get("generation_config"), model.generation_config)
    values = (options.get(name), *(getattr(config, name, None) for config in configs))
    return next((value for value in values if value is not None), None)


@contextmanager
def _in_step_with_other_processes(model: Any, device: torch.device) -> Iterator[None]:
    """`synced_gpus` would need as many calls in each process, and runs finished rows past their last position."""
    if not has_shards(model):
        yield
        return
    inner, token = unwrap_peft(model), torch.zeros(1, 1, dtype=torch.long, device=device)
    one_pass = {"max_new_tokens": 1, "max_length": None, "num_beams": 1, "synced_gpus": False}
    with torch.no_grad(), ExitStack() as stack:
        model(input_ids=token)  # FSDP takes the first module that is called for its root, and leaves that gathered.
        if isinstance(model, FSDPModule) and "generate" in vars(model):
            # `Trainer` registered it with FSDP, which would gather the root again in each call.
            stack.callback(setattr, model, "generate", vars(model).pop("generate"))
        with equal_passes(inner, lambda: model.generate(input_ids=token, attention_mask=token + 1, **one_pass), device):
            yield


def _budget(model: Model, options: Options, prompt_length: int, context: int | None) -> int:
    asked_for_total = options.get("max_length") is not None and options.get("max_new_tokens") is None
    new_tokens = None if asked_for_total else setting(model, options, "max_new_tokens")
    total = setting(model, options, "max_length") if new_tokens is None else None
    if new_tokens is None and total is None:
        new_tokens = DEFAULT_NEW_TOKENS
    totals = [limit for limit in (total, context) if limit is not None]
    if totals and prompt_length >= min(totals):
        raise ValueError(
            f"A prompt of {prompt_length} tokens leaves no room to generate within {min(totals)} tokens. Set "
            "max_new_tokens instead of generation_max_length, or cut prompts with a lower max_length."
        )
    return min(limit for limit in (new_tokens, *(total - prompt_length for total in totals)) if limit is not None)


def _can_batch(
    model: Model, options: Options, prompts: Sequence[list[int]], budgets: list[int], context: int | None
) -> bool:
    lengths = {len(prompt) for prompt in prompts}
    if len(lengths) <= 1:
        return True
    # Finished rows keep advancing, and would run past the last position.
    overruns = context is not None and max(lengths) + max(budgets) > context
    # Beams are ranked when the batch stops, and these options count or read the padding.
    beams_differ = (setting(model, options, "num_beams") or 1) > 1 and len(set(budgets)) > 1
    sees_padding = any(setting(model, options, name) for name in ("min_length", "no_repeat_ngram_size"))
    recurrent = getattr(unwrap_peft(model), "_is_stateful", False) or model.config.model_type in _REMEMBER_PADDING
    has_prefix = virtual_tokens(model) > 0  # Padding would lie between a learnt prompt and the row.
    return not (overruns or beams_differ or sees_padding or recurrent or has_prefix)


def _generate(model: Any, prompts: Sequence[list[int]], device: torch.device, options: Options) -> list[list[int]]:
    if is_encoder_decoder(model):
        batch = SFTDataCollator(label_inputs=False)([{"input_ids": prompt} for prompt in prompts])
        output = model.generate(**{name: tensor.to(device) for name, tensor in batch.items()}, **options)
        return getattr(output, "sequences", output)[:, 1:].tolist()
    output = model.generate(**left_padded(prompts, device), **options)
    return getattr(output, "sequences", output)[:, max(map(len, prompts)) :].tolist()


def _up_to_stop(tokens: list[int], stops: Sequence[int]) -> list[int]:
    return next((tokens[: position + 1] for position, token in enumerate(tokens) if token in stops), tokens)
