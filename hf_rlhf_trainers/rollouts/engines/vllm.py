"""vLLM in the training process."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from ...data.chat.replies import ReplyReader
from ...errors import require
from ...introspection import unwrap_peft
from ...random_state import keeping_random_state
from ..types import RolloutRequest, Trajectory
from .base import RolloutEngine, up_to_stop
from .weights import adapter_config, checkpoint_layers, write_lora

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # The sizes that vLLM has room for.


def sampling_options(request: RolloutRequest) -> dict[str, object]:
    """A request as vLLM's sampling parameters. All are given, since it would take the rest from the model's config."""
    return {
        **{name: getattr(request, name) for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")},
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "max_tokens": request.max_new_tokens,
        "seed": int(np.random.SeedSequence(request.seed).generate_state(1)[0]),
        "stop": list(request.stop_strings),
        "stop_token_ids": list(request.stop_token_ids),
        "ignore_eos": True,  # Those hold it, if the trainer's tokenizer has one.
        "skip_special_tokens": False,
        "logprobs": 0,  # The sampled token's alone.
    }


class ColocatedVLLM(RolloutEngine):
    """A `vllm.LLM` in each process, which starts at the first sync and gets all its weights from the live model.

    Args:
        autocast: The dtype that training computes in, if that is not the model's own.
        raw_logprobs: Set it if requests will be filtered. vLLM's log-probabilities after the temperature would be too.
        options: Keywords for `vllm.LLM`.
    """

    queues_requests = True

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        autocast: torch.dtype | None,
        raw_logprobs: bool,
        options: Mapping[str, object],
    ) -> None:
        self._vllm = require("vllm", "use_vllm")
        self._tokenizer, self._reader, self._options = tokenizer, ReplyReader(tokenizer), dict(options)
        self.dtype, self.raw_logprobs = autocast, raw_logprobs
        self._folder = tempfile.TemporaryDirectory()
        self._llm: Any = None
        self._lora: Any = None
        self._is_asleep = False

    def generate(self, requests: Sequence[RolloutRequest]) -> list[Trajectory]:
        prompts = [{"prompt_token_ids": each.prompt.ids} for each in requests]
        params = [self._vllm.SamplingParams(**sampling_options(each)) for each in requests]
        with keeping_random_state():
            outputs = self._llm.generate(prompts, params, lora_request=self._lora, use_tqdm=False)
        trajectories = []
        for request, (sample,) in zip(requests, (each.outputs for each in outputs), strict=True):
            logprobs = [step[token].logprob for token, step in zip(sample.token_ids, sample.logprobs, strict=True)]
            trajectories.append(up_to_stop(request, self._reader, list(sample.token_ids), logprobs))
        return trajectories

    def sync_weights(self, model: nn.Module) -> None:
        is_adapted, is_new = adapter_config(model) is not None, self._llm is None
        if torch.accelerator.is_available():
            torch.accelerator.empty_cache()  # vLLM cannot use what torch keeps for itself.
        with keeping_random_state():
            if is_new:
                self._llm = self._start(model)
            if self._is_asleep:
                self._llm.wake_up(tags=["weights"])
            if is_new or not is_adapted:
                weights = (each for layer in checkpoint_layers(model) for each in layer.items())
                self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
            if self._is_asleep:
                self._llm.wake_up()
        self._is_asleep = False
        if is_adapted:
            self._send_adapter(model)
        self._llm.reset_prefix_cache()

    def sleep(self) -> None:
        if self._llm is not None and self._options.get("enable_sleep_mode") and not self._is_asleep:
            self._llm.sleep(level=2 if self._lora is None else 1)  # Level 1 keeps an adapter's base on the host.
            self._is_asleep = True

    def _start(self, model: nn.Module) -> Any:
        base, folder = unwrap_peft(model), self._folder.name
        self.dtype = self.dtype or base.dtype
        config = type(base.config).from_dict(base.config.to_dict())
        config.architectures = [next(each.__name__ for each in type(base).__mro__ if "fsdp" not in each.__module__)]
        vars(config).pop("quantization_config", None)  # It gets the weights dequantised, as the policy uses them.
        config.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)

        options: dict[str, object] = {"dtype": str(self.dtype).removeprefix("torch."), "load_format": "dummy"}
        options["logprobs_mode"] = "raw_logprobs" if self.raw_logprobs else "processed_logprobs"
        is_launched = torch.distributed.is_initialized()
        options["distributed_executor_backend"] = "external_launcher" if is_launched else "uni"
        if (adapter := adapter_config(model)) is not None:
            rank = max(adapter.r, *adapter.rank_pattern.values(), 0)
            options |= {
                "enable_lora": True,
                "max_lora_rank": next((each for each in _LORA_RANKS if each >= rank), rank),
            }
        if not torch.accelerator.is_available():
            self._options["enable_sleep_mode"] = False  # There is no other memory to move anything to.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # Weights are handed over as they are, in this process.
        return self._vllm.LLM(folder, **options | self._options)

    def _send_adapter(self, model: nn.Module) -> None:
        number = 0 if self._lora is None else self._lora.lora_int_id
        if number:
            self._llm.llm_engine.remove_lora(number)
        (folder := Path(self._folder.name, "adapter")).mkdir(exist_ok=True)
        write_lora(model, folder)
        request_class = require("vllm.lora.request", "use_vllm").LoRARequest
        self._lora = request_class(f"policy-{number + 1}", number + 1, str(folder))
