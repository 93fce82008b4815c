"""Training against a server. `make test-vllm` does the same against a real vLLM."""

import math
import re
import sys
import threading
from itertools import count
from pathlib import Path

import pytest
import torch

from hf_rlhf_trainers.errors import EngineError

from .. import agents, online, tiny
from ..methods import SGD
from .server import Server

SIZES = {"max_completion_length": 4, "per_device_train_batch_size": 4, "learning_rate": 1e-2, "max_steps": 3}


def settings_for(server, **settings):
    return {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url, **settings}


def client(server, options=None, method=online.grpo, **settings):
    return method("base", options, **settings_for(server, **SIZES | settings))


def paths(server):
    return [path for path, _ in server.calls]


@pytest.mark.parametrize(
    ("kind", "config", "method", "mode"),
    [
        ("llama", {"tie_word_embeddings": True}, online.grpo, "raw_logprobs"),
        ("mixtral", {}, online.grpo, "processed_logprobs"),
        ("qwen3_5_text", {}, online.ppo, "raw_logprobs"),
    ],
)
def test_the_server_samples_from_the_latest_weights(kind, config, method, mode):
    with Server(online.base(kind, **config), mode) as server:
        settings = {"num_ppo_epochs": 1} if method is online.ppo else {}
        (trainer := client(server, None, method, temperature=0.7, **settings)).train()
        gaps = [*tiny.logged(trainer, "sampling/logprob_gap"), trainer.evaluate()["eval_sampling/logprob_gap"]]
    assert (len(gaps), max(gaps) < 1e-4, paths(server).count("/collective_rpc")) == (4, True, 4)
    assert tiny.logged(trainer, "sampling/importance_weight") == pytest.approx([1] * 3, abs=1e-3)
    assert "lm_head.weight" in server.received
    requests = [body for path, body in server.calls if path == "/v1/completions"]
    assert len({each["cache_salt"] for each in requests}) == 4
    assert requests[0]["prompt"] in [tiny.tokenizer().encode(row["prompt"]) for row in online.PROMPTS]


@pytest.mark.parametrize("method", [online.grpo, online.ppo])
def test_under_lora_only_the_adapter_is_sent(method):
    with Server(online.base()) as server:
        (trainer := client(server, {"peft_config": tiny.lora()}, method)).train()
    assert max(tiny.logged(trainer, "sampling/logprob_gap")) < 1e-4
    assert ("/collective_rpc" in paths(server), all(".lora_" in name for name in server.received)) == (False, True)


def test_episodes_of_several_turns_go_through_the_server_as_token_ids():
    with Server(agents.babbler()) as server:
        (
            trainer := agents.trainer(
                model="base", max_tool_calling_iterations=1, per_device_train_batch_size=4, **settings_for(server)
            )
        ).train()
    assert (
        tiny.logged(trainer, "tools/call_frequency")[0] > 0 and tiny.logged(trainer, "sampling/logprob_gap")[0] < 1e-4
    )


def test_a_stale_server_stops_the_run_and_the_last_checkpoint_resumes():
    with Server(online.base()) as server:
        (whole := client(server, output_dir="whole")).train()
        server.restart()
        server.ignores_weights = True
        with pytest.raises(EngineError, match=rf"{server.url} .* differ from the trainer's by .* the limit is 0\.002"):
            (stale := client(server, save_strategy="steps", save_steps=1)).train()
        with pytest.raises(EngineError, match="differ from the trainer's"):
            stale.evaluate()
        server.ignores_weights = False
        (resumed := client(server)).train("out/checkpoint-1")
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), rtol=0, atol=0)


@pytest.mark.parametrize("method", [online.grpo, online.ppo])
@pytest.mark.parametrize(
    ("settings", "factor"),
    [
        ({"vllm_importance_sampling_correction": False}, 1),
        ({}, math.exp(4 * 0.05)),
        ({"vllm_importance_sampling_clip_max": 1.1}, 0),
        ({"vllm_importance_sampling_mode": "sequence_truncate", "vllm_importance_sampling_clip_max": 1.1}, 1.1),
        ({"vllm_importance_sampling_mode": "token_mask", "vllm_importance_sampling_clip_max": 1.1}, math.exp(0.05)),
        ({"vllm_importance_sampling_mode": "token_truncate", "vllm_importance_sampling_clip_min": 1.3}, 1.3),
    ],
    ids=str,
)
def test_a_gap_that_rounding_explains_weighs_the_policys_gradient(method, settings, factor):
    def gradient(noise, **settings):
        server.noise, own = noise, {"vf_coef": 0.0} if method is online.ppo else {}
        trainer = client(server, None, method, max_steps=1, **SGD, **own, **settings)
        return torch.cat([each.flatten() for each in online.gradients(trainer)[0].values()])

    with Server(tiny.saved(tiny.language_model()), dtype="torch.bfloat16") as server:  # Every completion has 4 tokens.
        torch.testing.assert_close(gradient(-0.05, **settings), factor * gradient(0.0), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"peft_config": tiny.lora()}], ids=["full", "lora"])
@pytest.mark.parametrize("answer", ["drop", 503, None], ids=["hanging up", "busy", "unseen"])
def test_a_server_that_restarts_gets_the_weights_again_and_the_run_is_the_same(options, answer, notices):
    def restarting(path, requests=count(1)):  # noqa: B008
        if path == "/v1/completions" and next(requests) == 10:
            with server.lock:
                server.restart()
            return answer
        return None

    with Server(online.base()) as server:
        (whole := client(server, options)).train()
        server.fault = restarting
        (troubled := client(server, options)).train()
    torch.testing.assert_close(tiny.weights(troubled.model), tiny.weights(whole.model), rtol=0, atol=0)
    assert any("weights are sent again" in each for each in notices())


@pytest.mark.parametrize("state", ["down", "slow"])
def test_a_server_that_does_not_answer_gets_three_attempts_and_an_error_with_its_address(state):
    released = threading.Event()
    with Server(online.base()) as server:
        trainer = client(
            server,
            vllm_server_timeout=0.2 if state == "down" else 0.5,
            num_generations=2,
            per_device_train_batch_size=2,
        )
        server.fault = lambda path: (
            "drop" if state == "down" or (path == "/v1/completions" and released.wait()) else None
        )
        with pytest.raises(EngineError, match=f"server at {re.escape(server.url)} failed.* last of 3 attempts"):
            trainer.train()
        released.set()
    assert paths(server).count("/collective_rpc") == (0 if state == "down" else 3)


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("/collective_rpc", {}, "VLLM_SERVER_DEV_MODE=1"),
        ("/v1/load_lora_adapter", {"peft_config": tiny.lora()}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
    ],
)
def test_a_server_that_takes_no_weights_is_told_how_to_start(path, options, message):
    with Server(online.base()) as server:
        server.fault = lambda asked: 404 if asked in (path, "/server_info") else None
        with pytest.raises(EngineError, match=message):
            client(server, options).train()


def test_filters_need_the_servers_unfiltered_log_probabilities():
    with (
        Server(online.base(), "processed_logprobs") as server,
        pytest.raises(EngineError, match="without --logprobs-mode"),
    ):
        client(server, top_p=0.9).train()


@pytest.mark.parametrize(
    ("kind", "options", "settings", "message"),
    [
        ("t5", {}, {}, "decoder-only"),
        ("llama", {"peft_config": tiny.lora(use_dora=True)}, {}, "this one sets use_dora"),
        ("llama", {}, {"vllm_mode": "server", "vllm_server_base_url": "file:///weights"}, "must look like http"),
    ],
)
def test_what_vllm_cannot_serve_is_refused(kind, options, settings, message):
    with pytest.raises(ValueError, match=message):
        online.grpo(online.base(kind), options, use_vllm=True, **settings)


def test_a_missing_vllm_is_named_before_training(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(ModuleNotFoundError, match="pip install vllm"):
        online.grpo(use_vllm=True)


def test_an_evaluation_survives_a_restart_that_no_request_saw():
    def restarting(path, requests=count()):  # noqa: B008
        if path == "/v1/completions" and next(requests) == 0:
            server.restart()

    with Server(online.base()) as server:
        (trainer := client(server)).train()
        expected, server.fault = trainer.evaluate()["eval_reward"], restarting
        assert trainer.evaluate()["eval_reward"] == expected


def test_a_gap_that_grows_within_its_limit_is_reported(notices):
    with Server(online.base(), dtype="torch.bfloat16") as server:
        server.ignores_weights = True
        client(server, learning_rate=2e-4).train()
    assert sum("may be missing new weights" in each for each in notices()) == 1


def test_runs_that_share_a_place_for_weights_have_a_folder_each():
    with Server(online.base()) as server:
        for name in ("first", "second"):
            client(server, output_dir=name, vllm_weights_dir="shared", max_steps=1).train()
    assert len(list(Path("shared").iterdir())) == 2


def test_a_rollout_func_need_not_know_its_log_probabilities():
    def rollout(prompts, trainer):
        turns = trainer.sample(starts := [[7, 8]] * trainer.num_generations)
        return {"prompt_ids": starts, "completion_ids": [each.token_ids for each in turns], "logprobs": None}

    with Server(online.base()) as server:
        (trainer := client(server, {"rollout_func": rollout})).train()
    assert tiny.logged(trainer, "sampling/importance_weight") == [1] * 3
