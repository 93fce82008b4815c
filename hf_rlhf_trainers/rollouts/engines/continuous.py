"""The built-in sampler on transformers' continuous batching, in which a finished row's place goes to a waiting one."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import fields, replace
from statistics import fmean
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig, LogitsProcessorList
from transformers.generation.continuous_batching.cb_logits_processors import (
    ContinuousBatchingLogitsProcessor,
    ContinuousBatchingLogitsProcessorList,
)
from transformers.generation.continuous_batching.requests import FutureRequestState

from ...data.chat.replies import ReplyReader
from ...distributed.sharding import has_shards
from ...forward.hooks import overriding, patch_forward
from ...forward.paths import Strategy
from ...forward.probe import is_half_precision
from ...forward.prompt_cache import PromptCache
from ...forward.runner import ModelRunner
from ...introspection import (
    is_encoder_decoder,
    rescales_positions,
    sample_batch,
    unwrap_peft,
    virtual_tokens,
)
from ...random_state import keeping_random_state
from ..types import RolloutRequest, Trajectory
from .draws import TokenDraws
from .local import LocalEngine

_PAGE_TOKENS = 256  # FlashAttention's paged kernel takes no smaller page.
_CPU_PAGE_TOKENS = 16
_KEYS_PER_WIDTH = 4


class ContinuousEngine(LocalEngine):
    """Draws the same tokens as `LocalEngine`, for at most `batch_size` rows at a time.

    Args:
        always: Batch continuously also where that is expected to be slower.
    """

    queues_requests = True

    def __init__(
        self, runner: ModelRunner, reader: ReplyReader, accelerator: Accelerator, batch_size: int, always: bool
    ) -> None:
        super().__init__(runner, reader, accelerator)
        self._batch_size, self._always = batch_size, always

    def generate(self, requests: Sequence[RolloutRequest]) -> list[Trajectory]:
        size, in_one_batch = self._batch_size, super().generate
        if len(requests) > size and (self._always or self._is_quicker(requests)):
            return self._continuously(requests)
        return [
            each for start in range(0, len(requests), size) for each in in_one_batch(requests[start : start + size])
        ]

    def _is_quicker(self, requests: Sequence[RolloutRequest]) -> bool:
        """Without FlashAttention each row attends to all rows' keys under a mask, which soon outweighs the rest."""
        config = self.runner.model.config.get_text_config()
        keys = self._batch_size * fmean(len(each.prompt.ids) + each.max_new_tokens / 2 for each in requests)
        if not (is_quicker := "flash" in config._attn_implementation or keys <= _KEYS_PER_WIDTH * config.hidden_size):
            self.runner.warn(
                "Continuous batching is not used, because without FlashAttention it is slower for rows this long."
            )
        return is_quicker

    def fallback_reason(self, like: RolloutRequest) -> str:
        """Why the model cannot sample in this way, as a sample shows; or an empty string."""
        model = self.runner.model
        if has_shards(model):
            return "the model is sharded"
        is_plain = not (is_encoder_decoder(model) or virtual_tokens(model) or rescales_positions(model))
        if not (is_plain and self.runner.tested_path.strategy == Strategy.PACKED and PromptCache.suits(model)):
            return "the model needs more than a cache of keys and values"
        ids, mask = sample_batch(model, self.accelerator.device)
        prompts = [replace(like.prompt, ids=row[kept.bool()].tolist()) for row, kept in zip(ids, mask, strict=True)]
        requests = [RolloutRequest(prompt, [0], 3, 1.0, top_k=1) for prompt in prompts]
        try:
            with _quietly():
                found = self._continuously(requests)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # Each architecture fails in a way of its own.
            return f"it fails for this model ({failure!r:.200})"
        gap = 0.0
        for own, expected in zip(found, super().generate(requests), strict=True):
            # Rounding may choose another token, after which the two cannot be compared.
            shared = 1 + next((at for at in range(2) if own.token_ids[at] != expected.token_ids[at]), 2)
            gap = max(gap, *(abs(own.logprobs[at] - expected.logprobs[at]) for at in range(shared)))
        return (
            "" if gap <= (0.25 if is_half_precision(model) else 1e-3) else f"its log-probabilities are off by {gap:.2g}"
        )

    def _continuously(self, requests: Sequence[RolloutRequest]) -> list[Trajectory]:
        model: Any = unwrap_peft(self.runner.model)
        stops, forward = list(requests[0].stop_token_ids) or -1, model.forward

        def in_its_thread(*args: object, **kwargs: Any) -> object:
            # Neither of the first two reaches there from this thread.
            with torch.no_grad(), self.accelerator.autocast(), _casting(kwargs.get("cache")):
                return forward(*args, **kwargs)

        def add(row: int) -> None:
            manager.add_request(requests[row].prompt.ids, str(row), requests[row].max_new_tokens)

        draws = TokenDraws(requests, self.reader)
        with keeping_random_state(), ExitStack() as stack:
            manager = model.init_continuous_batching(GenerationConfig(eos_token_id=stops), self._config(requests))
            stack.callback(manager.destroy)
            drawing = LogitsProcessorList([_Drawing(draws, requests, add)])
            manager.logit_processor = ContinuousBatchingLogitsProcessorList(drawing)
            manager.logit_processor.tensors_required = 1
            stack.enter_context(patch_forward(model, in_its_thread))
            manager.start()
            stack.callback(manager.stop, hard_stop=True)
            for _ in requests:
                while (result := manager.get_result(timeout=0.1)) is None and manager.is_running():
                    pass
                if result is None or result.error:
                    cause = manager.background_thread_status.fatal_error
                    raise cause or RuntimeError(f"Continuous batching failed: {result and result.error}")
        return draws.trajectories()

    def _config(self, requests: Sequence[RolloutRequest]) -> ContinuousBatchingConfig:
        page = _CPU_PAGE_TOKENS if self.accelerator.device.type == "cpu" else _PAGE_TOKENS
        pages = sorted((len(each.prompt.ids) + each.max_new_tokens) // page + 2 for each in requests)
        names = {each.name for each in fields(ContinuousBatchingConfig)}
        page_name = "page_size" if "page_size" in names else "block_size"  # Its older name.
        settings: dict[str, Any] = {
            page_name: page,
            "num_blocks": sum(pages[-self._batch_size :]),
            "safety_margin": 0.0,
        }
        settings |= {"max_requests_per_batch": self._batch_size, "max_batch_tokens": max(2048, self._batch_size)}
        # Draws are made in Python, for the batch that was prepared last.
        settings |= {"use_cuda_graph": False, "use_async_batching": False}
        settings |= dict.fromkeys(names & {"auto_switch_to_flash"}, False)  # It might fetch a kernel from the Hub.
        return ContinuousBatchingConfig(**settings)


class _Drawing(ContinuousBatchingLogitsProcessor):
    """Draws for the batch's rows. Requests for one prompt wait until its first has filled the pages that they share."""

    supported_kwargs, ignored_kwargs = {}, ()

    def __init__(self, draws: TokenDraws, requests: Sequence[RolloutRequest], add: Callable[[int], None]) -> None:
        groups: dict[tuple[int, ...], list[int]] = {}
        for row, request in enumerate(requests):
            groups.setdefault(tuple(request.prompt.ids), []).append(row)
        self._draws, self._add, self._groups = draws, add, deque(groups.values())
        self._rows: list[int] = []
        self._admit()

    def _admit(self) -> None:
        while self._groups:
            self._add(self._groups[0][0])
            if len(self._groups[0]) > 1:
                return
            self._groups.popleft()

    def fill_defaults(self, int32_tensor: Tensor) -> None:
        pass

    def prepare_tensor_args(self, requests_with_new_token: list[FutureRequestState]) -> Tensor:
        self._rows = [int(each.state.request_id) for each in requests_with_new_token]
        return torch.zeros(len(self._rows), dtype=torch.int32)

    def __call__(self, scores: Tensor, tensor_arg: Tensor) -> Tensor:
        if self._rows:
            scores[: len(self._rows)] = self._draws(self._rows, scores[: len(self._rows)])
        if self._groups and self._groups[0][0] in self._rows:
            for row in self._groups.popleft()[1:]:
                self._add(row)
            self._admit()
        return scores


def _casting(cache: Any) -> AbstractContextManager[None]:
    """The cache has the weights' dtype, and under autocast is given keys and values of another."""

    def update(key_states: Tensor, value_states: Tensor, *args: object, **kwargs: object) -> object:
        return type(cache).update(cache, key_states.to(cache.dtype), value_states.to(cache.dtype), *args, **kwargs)

    return overriding(cache, update=update) if hasattr(cache, "dtype") else nullcontext()


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers logs a failure with its traceback, and here one is only an answer."""
    logger = logging.getLogger("ContinuousBatchingLogger")
    logger.disabled, was_disabled = True, logger.disabled
    try:
        yield
    finally:
        logger.disabled = was_disabled
