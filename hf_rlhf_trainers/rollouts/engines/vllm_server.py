"""A stock `vllm serve`, which reads new weights from a folder that it shares with the trainer."""

import atexit
import json
import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen
from uuid import uuid4

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from torch import nn
from transformers import PreTrainedTokenizerBase

from ...checkpoints.tensor_files import write_tensors
from ...data.chat.replies import ReplyReader
from ...errors import EngineError, naming_failed_write
from ..background import map_concurrently
from ..types import RolloutRequest, Trajectory
from .base import RolloutEngine, up_to_stop
from .vllm import sampling_options
from .weights import adapter_config, checkpoint_layers, write_lora

_ATTEMPTS = 3
_CONNECTIONS = 256
_ADAPTER_NAME = "hf-rlhf-policy"
_NEEDED_FOR = {
    "/collective_rpc": "Start it with VLLM_SERVER_DEV_MODE=1, so that it accepts new weights.",
    "/v1/load_lora_adapter": "Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and --max-lora-rank.",
}


class _UnavailableError(EngineError):
    """A failure that may pass."""


class VLLMServer(RolloutEngine):
    """Every process sends its own requests, and the first one the weights.

    Args:
        url: The server's address.
        timeout: The seconds to wait for it to come up, and for an answer. The latter double after each that is late.
        folder: Where the weights are written. The server must see it under the same path.
        warn: Is told of each retry.
    """

    queues_requests = True

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, url: str, timeout: float, folder: Path, warn: Callable[[str], None]
    ) -> None:
        address = urlsplit(url)
        if address.scheme not in ("http", "https") or not address.hostname or address.username:
            raise ValueError(
                "vllm_server_base_url must look like http://host:8000. To pass an API key, set VLLM_API_KEY."
            )
        self._url, self._reader, self._warn = url.rstrip("/").removesuffix("/v1"), ReplyReader(tokenizer), warn
        self._timeout = self._patience = timeout
        self._folder = folder.absolute()
        self._model_name, self._salt, self._is_adapted = "", "", False
        if PartialState().is_main_process:
            atexit.register(shutil.rmtree, self._folder, ignore_errors=True)

    def __str__(self) -> str:
        return f"The vLLM server at {self._url}"

    def generate(self, requests: Sequence[RolloutRequest]) -> list[Trajectory]:
        if requests[0].is_filtered and not self.raw_logprobs:
            raise EngineError(
                f"{self} applies top_p, top_k, min_p and penalties to its log-probabilities, "
                "so they cannot be compared with the trainer's. Start it without --logprobs-mode."
            )
        done: dict[int, Trajectory] = {}
        failures: list[EngineError] = []

        def sample(row: int) -> None:
            try:
                if not failures:  # Or each that waits would take the whole timeout to fail.
                    done[row] = self._sample(requests[row])
            except EngineError as error:
                failures.append(error)

        def sample_the_rest() -> None:
            failures.clear()
            map_concurrently(sample, [row for row in range(len(requests)) if row not in done], _CONNECTIONS)
            if failures:
                raise failures[0]

        self._retrying(sample_the_rest, recover=self._load)
        return [done[row] for row in range(len(requests))]

    def sync_weights(self, model: nn.Module) -> None:
        is_main, self._is_adapted = PartialState().is_main_process, adapter_config(model) is not None
        self._write(model, is_main)
        outcome: object = None
        if is_main:
            try:
                self._retrying(self._load)
                outcome = (self._model_name, self._salt, self.dtype, self.raw_logprobs)
            except EngineError as error:
                outcome = error  # The other processes must not wait for ever.
        if isinstance(outcome := broadcast_object_list([outcome])[0], EngineError):
            raise outcome
        self._model_name, self._salt, self.dtype, self.raw_logprobs = outcome

    def _write(self, model: nn.Module, is_main: bool) -> None:
        with naming_failed_write(self._folder):
            if is_main:
                shutil.rmtree(self._folder, ignore_errors=True)
                self._folder.mkdir(parents=True)
            if self._is_adapted:
                return write_lora(model, self._folder if is_main else None)
            for number, layer in enumerate(checkpoint_layers(model)):
                if is_main:
                    write_tensors(self._folder / f"layer-{number:04}.safetensors", layer)
        return None

    def _load(self) -> None:
        """Have the server take the weights in the folder. Any process may ask alone, after a restart."""
        self._wait_until_up()
        self._model_name = self._call("/v1/models")["data"][0]["id"]
        config = {}
        with suppress(EngineError):  # Only a server in development mode tells. These defaults are vLLM's own.
            config = self._call("/server_info?config_format=json")["vllm_config"]["model_config"]
        self.dtype = torch.float32 if "float32" in str(config.get("dtype")) else torch.bfloat16
        self.raw_logprobs = config.get("logprobs_mode", "raw_logprobs") == "raw_logprobs"
        if self._is_adapted:
            adapter = {"lora_name": _ADAPTER_NAME, "lora_path": str(self._folder), "load_inplace": True}
            self._call("/v1/load_lora_adapter", adapter)
        else:
            self._call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(self._folder)}})
        self._salt = uuid4().hex  # Prefixes that were cached under other weights then never match.

    def _sample(self, request: RolloutRequest) -> Trajectory:
        body: dict[str, object] = {
            "model": _ADAPTER_NAME if self._is_adapted else self._model_name,
            "prompt": request.prompt.ids,
        }
        body |= {**sampling_options(request), "return_token_ids": True, "cache_salt": self._salt}
        (choice,) = self._call("/v1/completions", body)["choices"]
        if choice["finish_reason"] not in ("stop", "length"):
            raise _UnavailableError(f"it ended a completion with {choice['finish_reason']!r}")
        return up_to_stop(request, self._reader, choice["token_ids"], choice["logprobs"]["token_logprobs"])

    def _retrying(self, work: Callable[[], None], recover: Callable[[], None] = lambda: None) -> None:
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                if attempt > 1:
                    recover()
                return work()
            except _UnavailableError as error:
                failure = f"{self} failed, because {error}"
                if attempt == _ATTEMPTS:
                    raise EngineError(
                        f"{failure}. That was the last of {_ATTEMPTS} attempts. Restart the server, or raise "
                        "vllm_server_timeout if it is only slow, and resume from the last checkpoint."
                    ) from error
                self._warn(f"{failure}. The weights are sent again, for attempt {attempt + 1} of {_ATTEMPTS}.")
                if isinstance(error.__cause__, TimeoutError):
                    self._patience = min(2 * self._patience, self._timeout * 2 ** (_ATTEMPTS - 1))
        return None

    def _wait_until_up(self) -> None:
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                return self._call("/health")
            except _UnavailableError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(min(1.0, self._timeout / 10))

    def _call(self, path: str, body: object = None) -> Any:
        request = Request(self._url + path, None if body is None else json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        if key := os.environ.get("VLLM_API_KEY"):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urlopen(request, timeout=self._patience) as response:
                content = response.read()
                return json.loads(content) if "json" in response.headers.get_content_type() else None
        except HTTPError as error:
            answer = f"it answered {path} with {error.code}: {error.read(500).decode(errors='replace')!r}"
            has_lost_adapter = error.code == 404 and path == "/v1/completions"
            hint = _NEEDED_FOR.get(path, "")
            hint += f" It must be able to read {self._folder}; see vllm_weights_dir." if hint else ""
            if error.code >= 500 or error.code == 429 or has_lost_adapter:
                raise _UnavailableError(f"{answer}. {hint}".rstrip(". ")) from error
            raise EngineError(f"{self} refused, and {answer}. {hint}".strip()) from error
        except (OSError, HTTPException, ValueError) as error:
            raise _UnavailableError(f"{path} got no answer ({getattr(error, 'reason', error)})") from error
