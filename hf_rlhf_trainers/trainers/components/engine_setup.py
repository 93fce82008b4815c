"""From a run's arguments to its engine and the settings of its requests."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import torch
from accelerate import Accelerator
from transformers import PreTrainedTokenizerBase

from ...data.chat.replies import ReplyReader
from ...data.options import check_choice
from ...data.processors.prompt import Prompt
from ...data.tokenizing import stop_token_ids
from ...forward.modes import evaluating
from ...forward.runner import ModelRunner
from ...introspection import Model, context_length, id_list
from ...losses.policy import IMPORTANCE_SAMPLING_MODES
from ...rollouts.engines.base import RolloutEngine
from ...rollouts.engines.continuous import ContinuousEngine
from ...rollouts.engines.local import LocalEngine
from ...rollouts.engines.vllm import ColocatedVLLM
from ...rollouts.engines.vllm_server import VLLMServer
from ...rollouts.engines.weights import check_for_vllm
from ...rollouts.types import RolloutRequest
from ..arguments import VLLM_MODES, OnlineArguments, keywords, loading_options
from ..validation import check_ranges

_FILTERS = ("top_p", "top_k", "min_p", "repetition_penalty", "stop_strings")


def check_sampling(args: OnlineArguments, has_engine: bool) -> None:
    """Raise if the options for sampling cannot be honoured."""
    if args.max_completion_length is None:
        raise ValueError("max_completion_length must be a number, not None: the most tokens that may be sampled.")
    check_ranges(args, positive=("per_device_rollout_batch_size", "max_completion_length", "temperature"))
    if unknown := [name for name in keywords(args, "generation_kwargs") if name not in (*_FILTERS, "stop")]:
        raise ValueError(f"generation_kwargs takes only {', '.join(_FILTERS)}; got {unknown[0]}.")
    filters = _filters(args)
    check_ranges(filters, positive=("top_p", "repetition_penalty"), not_negative=["top_k"], shares=("top_p", "min_p"))
    if not all(isinstance(each, str) and each for each in filters.stop_strings):
        raise ValueError(f"stop_strings must be a list of non-empty strings; got {filters.stop_strings}.")
    check_choice("vllm_mode", args.vllm_mode, VLLM_MODES)
    check_choice("vllm_importance_sampling_mode", args.vllm_importance_sampling_mode, IMPORTANCE_SAMPLING_MODES)
    check_ranges(args, positive=("vllm_server_timeout", "vllm_max_logprob_gap", "vllm_importance_sampling_clip_max"))
    if (args.vllm_importance_sampling_clip_min or 0) >= (args.vllm_importance_sampling_clip_max or torch.inf):
        raise ValueError("vllm_importance_sampling_clip_min must be below vllm_importance_sampling_clip_max.")
    if has_engine + args.use_vllm + bool(args.use_transformers_continuous_batching) > 1:
        raise ValueError("Choose one of rollout_engine, use_vllm and use_transformers_continuous_batching.")
    if args.vllm_server_base_url and args.use_vllm and args.vllm_mode != "server":
        raise ValueError(
            "vllm_server_base_url is set, but vllm_mode is 'colocate'. Set vllm_mode='server' to use the server."
        )


def request_settings(args: OnlineArguments, model: Model, tokenizer: PreTrainedTokenizerBase) -> RolloutRequest:
    """What every request of the run is like. Its prompt is a stand-in."""
    filters = vars(_filters(args))
    filters["stop_strings"] += tuple(filter(None, [ReplyReader(tokenizer).stop_text]))
    stops = sorted({*id_list(model.generation_config.eos_token_id), *stop_token_ids(tokenizer)})
    prompt = Prompt([0], "?", {})
    return RolloutRequest(prompt, [0], args.max_completion_length, args.temperature, stop_token_ids=stops, **filters)


def built_in_engine(
    args: OnlineArguments,
    runner: ModelRunner,
    reader: ReplyReader,
    accelerator: Accelerator,
    like: RolloutRequest,
    rollout_size: int,
) -> RolloutEngine:
    """The model's own sampler, for rollouts of that size in each process. Rows that wait are batched continuously."""
    is_asked = args.use_transformers_continuous_batching
    if is_asked is False or not (is_asked or rollout_size > args.per_device_rollout_batch_size):
        return LocalEngine(runner, reader, accelerator)
    engine = ContinuousEngine(runner, reader, accelerator, args.per_device_rollout_batch_size, bool(is_asked))
    if runner.continuous_reason is None:
        with evaluating(runner.model):
            runner.continuous_reason = engine.fallback_reason(like)
    if not (reason := runner.continuous_reason):
        return engine
    if is_asked:
        raise ValueError(
            f"use_transformers_continuous_batching=True cannot be used, because {reason}. Leave the option out."
        )
    runner.warn(f"Continuous batching is not used, because {reason}.")
    return LocalEngine(runner, reader, accelerator)


def vllm_engine(
    args: OnlineArguments, model: Model, tokenizer: PreTrainedTokenizerBase, warn: Callable[[str], None]
) -> RolloutEngine:
    """The engine for `use_vllm`. Nothing is started or asked before its first sync."""
    check_for_vllm(model)
    if args.vllm_mode == "server":
        url = args.vllm_server_base_url or f"http://{args.vllm_server_host}:{args.vllm_server_port}"
        # Other runs may share the place. `Trainer` uploads nothing that starts with an underscore.
        run = hashlib.sha256(f"{url} {Path(args.output_dir).absolute()}".encode()).hexdigest()[:12]
        folder = Path(args.vllm_weights_dir or args.output_dir, f"_vllm_weights-{run}")
        return VLLMServer(tokenizer, url, args.vllm_server_timeout, folder, warn)
    options = {"gpu_memory_utilization": args.vllm_gpu_memory_utilization, "seed": args.seed}
    options |= {"enable_sleep_mode": args.vllm_enable_sleep_mode}
    options |= {"trust_remote_code": True} if loading_options(args).get("trust_remote_code") else {}
    length = args.vllm_max_model_length or args.max_length or context_length(model, tokenizer)
    options |= {"max_model_len": length} if length else {}
    autocast = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None
    is_filtered = request_settings(args, model, tokenizer).is_filtered
    return ColocatedVLLM(tokenizer, autocast, is_filtered, options | keywords(args, "vllm_engine_kwargs"))


def _filters(args: OnlineArguments) -> SimpleNamespace:
    given = keywords(args, "generation_kwargs")
    given |= {"stop_strings": given.pop("stop")} if "stop" in given else {}  # vLLM's name for them.
    filters = SimpleNamespace(**{name: given.get(name, getattr(args, name)) for name in _FILTERS})
    filters.top_k = 0 if filters.top_k in (None, -1) else filters.top_k
    filters.min_p = filters.min_p or 0.0
    strings = filters.stop_strings or ()
    filters.stop_strings = (strings,) if isinstance(strings, str) else tuple(strings)
    return filters
