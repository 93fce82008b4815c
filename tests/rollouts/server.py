"""A small server with the part of `vllm serve`'s interface that the trainers use, on a stock transformers model."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hf_rlhf_trainers.distributed.sharding import loading_whole


def load(folder, **options):
    with loading_whole():  # The server may live in a rank of ZeRO-3.
        return AutoModelForCausalLM.from_pretrained(folder, **options)


class Server(ThreadingHTTPServer):
    """`fault(path)` may return a status to answer with, or "drop" to hang up. `noise` is added to log-probabilities."""

    request_queue_size = 256

    def __init__(self, base, logprobs_mode="raw_logprobs", dtype="torch.float32"):
        super().__init__(("127.0.0.1", 0), Handler)
        self.base, self.config = str(Path(base).absolute()), {"logprobs_mode": logprobs_mode, "dtype": dtype}
        self.url, self.calls, self.lock = f"http://127.0.0.1:{self.server_port}", [], threading.Lock()
        self.fault, self.noise, self.ignores_weights = lambda _path: None, 0.0, False
        self.restart()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # A client that has given up.

    def restart(self):
        self.models = {"served": load(self.base)}

    def answer(self, path, body):
        if path == "/v1/models":
            return {"data": [{"id": name} for name in self.models]}
        if path == "/server_info":
            return {"vllm_config": {"model_config": self.config}}
        if path == "/v1/load_lora_adapter":
            self._load_adapter(body["lora_name"], Path(body["lora_path"]))
        if path == "/collective_rpc" and not self.ignores_weights:
            self._load(Path(body["kwargs"]["weights_path"]))
        return self._complete(**body) if path == "/v1/completions" else {}

    def _load(self, folder):
        """Through a checkpoint, whose names are the ones that vLLM knows."""
        self.received = {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}
        self.models["served"].config.save_pretrained(copy := Path(self.base + "-received"))
        save_file(self.received, copy / "model.safetensors")
        self.models["served"], report = load(copy, output_loading_info=True)
        assert not any(report.values()), report

    def _load_adapter(self, name, folder):
        self.received, config = (
            load_file(folder / "adapter_model.safetensors"),
            json.loads((folder / "adapter_config.json").read_text()),
        )
        self.models[name] = model = load(self.base)
        for key in filter(lambda key: "lora_A" in key, self.received):
            change = (
                self.received[key.replace("lora_A", "lora_B")] @ self.received[key] * config["lora_alpha"] / config["r"]
            )
            model.get_parameter(key.removeprefix("base_model.model.").replace(".lora_A", "")).data += change

    @torch.no_grad()
    def _complete(self, model, prompt, max_tokens, temperature, seed, stop_token_ids, **_):
        generator, ids, logprobs = torch.Generator().manual_seed(seed), [], []
        while len(ids) < max_tokens and not {*ids} & {*stop_token_ids}:
            logits = self.models[model](torch.tensor([prompt + ids])).logits[0, -1]
            ids.append(int(torch.multinomial((logits / temperature).softmax(-1), 1, generator=generator)))
            shown = logits if self.config["logprobs_mode"] == "raw_logprobs" else logits / temperature
            logprobs.append(shown.log_softmax(-1)[ids[-1]].item() + self.noise)
        return {"choices": [{"token_ids": ids, "logprobs": {"token_logprobs": logprobs}, "finish_reason": "length"}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, path = self.server, self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        server.calls.append((path, body))
        if (status := server.fault(path)) == "drop":
            return
        with server.lock:
            status = status or (404 if path == "/v1/completions" and body["model"] not in server.models else 200)
            content = json.dumps(server.answer(path, body) if status == 200 else {"error": "No."}).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *_):
        pass
