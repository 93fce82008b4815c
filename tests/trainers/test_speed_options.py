"""The fast path together with `torch_compile`, Liger and offloading, and what a run says of its speed and memory."""

import copy
import itertools
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.utils import counters
from transformers.models.llama import modeling_llama

from hf_rlhf_trainers import RewardScorer, SFTArguments, SFTTrainer
from hf_rlhf_trainers.forward import memory
from hf_rlhf_trainers.trainers.components import speed_options, throughput

from .. import online, tiny
from ..simulated_device import simulated_device

SGD = {"optim": "sgd", "learning_rate": 0.02}


@pytest.fixture
def _no_graphs(monkeypatch):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "no")  # The oldest transformers leaves its own there.
    torch.compiler.reset()
    counters.clear()


def numbers(trainer):
    trainer.train()
    return [*tiny.logged(trainer), *tiny.logged(trainer, "grad_norm"), trainer.evaluate()["eval_loss"]]


@pytest.mark.usefixtures("_no_graphs")
@pytest.mark.parametrize(
    ("method", "kind", "adapter", "backend"),
    [
        ("sft", "llama", None, "aot_eager"),
        ("dpo", "llama", tiny.lora(init_lora_weights=True, modules_to_save=["input_layernorm"]), "eager"),
        ("reward", "qwen3_5_text", None, "eager"),
        pytest.param("grpo", "gpt2", None, "aot_eager", marks=pytest.mark.exhaustive),
        pytest.param("sft", "gpt_oss", None, "aot_eager", marks=pytest.mark.exhaustive),
        pytest.param("reward", "bloom", None, "aot_eager", marks=pytest.mark.exhaustive),
        pytest.param("sft", "qwen3", None, "inductor", marks=pytest.mark.exhaustive),
    ],
)
def test_compiling_keeps_the_fast_path_and_makes_no_graph_for_a_new_batch(method, kind, adapter, backend, notices):
    def build(**settings):
        options = {"peft_config": copy.deepcopy(adapter)}
        return online.METHODS[method](
            online.base(kind), options, gradient_checkpointing=True, max_steps=6, **SGD, **settings
        )

    expected, said, graphs = numbers(plain := build()), notices(), []
    trainer = build(torch_compile_backend=backend)
    trainer.add_callback(callback := tiny.GradientRecorder())
    callback.on_step_end = lambda *_, **__: graphs.append(counters["stats"]["unique_graphs"])
    assert numbers(trainer) == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert (trainer.compute_path, notices()) == (plain.compute_path, said * 2)
    assert 0 < graphs[0] == graphs[-1] <= 20
    assert not any("forward" in vars(module) for module in trainer.model.modules())


@pytest.mark.usefixtures("_no_graphs")
@pytest.mark.parametrize("settings", [{"torch_compile_mode": "reduce-overhead"}, {"fast_path": False}])
def test_where_the_layers_cannot_be_compiled_alone_the_whole_model_is(settings, notices):
    trainer = online.sft(online.base(num_hidden_layers=1), torch_compile_backend="eager", max_steps=1, **settings)
    trainer.train()
    assert (trainer.compute_path.fast, trainer.model_wrapped._orig_mod) == (False, trainer.model)
    assert ["CUDA graphs" in notice for notice in notices()] == [True] * ("torch_compile_mode" in settings)


@pytest.mark.parametrize("method", ["sft", "reward", "dpo", "grpo"])
def test_liger_gives_its_layers_and_the_loss_and_the_fast_path_stay_ours(method, monkeypatch, notices):
    ops = pytest.importorskip("liger_kernel.ops")
    for name, value in vars(modeling_llama).items():  # Liger replaces some of them for good.
        monkeypatch.setattr(modeling_llama, name, value)
    expected, calls = numbers(online.METHODS[method](online.base(), max_steps=2, **SGD)), set()

    # Its patching is real. These two kernels run nowhere but on a GPU, so their formulas stand in.
    def norm(states, weight, epsilon, *_):
        calls.add("norm")
        return weight * states * (states.square().mean(-1, keepdim=True) + epsilon).rsqrt()

    def gated(gate, up, *_):
        calls.add("activation")
        return torch.nn.functional.silu(gate) * up

    monkeypatch.setattr(ops.LigerRMSNormFunction, "apply", norm)
    monkeypatch.setattr(ops.LigerSiLUMulFunction, "apply", gated)
    liger = {"use_liger_kernel": True, "liger_kernel_config": {"rope": False}}
    trainer = online.METHODS[method]("base", max_steps=2, **SGD, **liger)
    assert numbers(trainer) == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert (trainer.compute_path.fast, notices(), calls) == (True, [], {"norm", "activation"})
    assert (trainer.args.use_liger_kernel, trainer.args.liger_kernel_config) == (True, {"rope": False})


@pytest.mark.parametrize(("method", "checkpointing"), [("sft", False), ("reward", True), ("dpo", False)])
def test_offloading_moves_activations_but_no_weight_and_changes_no_number(method, checkpointing, monkeypatch):
    monkeypatch.setattr(memory, "_LEAST_OFFLOADED_BYTES", 512)
    moved, empty_like = [], torch.empty_like

    def host_buffer(tensor, **options):
        moved.extend([tuple(tensor.shape)] * (options.get("device") == "cpu"))
        return empty_like(tensor, **options)

    def build(**settings):
        return online.METHODS[method](
            online.base(), max_steps=2, gradient_checkpointing=checkpointing, **SGD, **settings
        )

    monkeypatch.setattr(torch, "empty_like", host_buffer)
    expected = numbers(build())
    with simulated_device():
        assert numbers(trainer := build(use_cpu=False, activation_offloading=True)) == pytest.approx(expected, rel=1e-4)
    assert trainer.compute_path.fast
    assert len(moved) >= 2 * 2  # At the least each layer's input in each step.
    assert {(16, 32), (32, 16), (tiny.VOCABULARY, 32)}.isdisjoint(moved)  # The weights for keys and for logits.


@pytest.mark.parametrize(("fast", "saved"), [(True, 4 / 10), (False, 0)])
def test_logs_have_the_speed_the_saving_and_the_memory(fast, saved, monkeypatch):
    monkeypatch.setattr(throughput, "time", SimpleNamespace(perf_counter=itertools.count(0, 2).__next__))
    rows = [{"input_ids": [5, 6, 7, 8, 9]}, {"input_ids": [5, 6, 10]}]  # 8 tokens in 10 places, and 6 are distinct.
    args = tiny.arguments(
        SFTArguments, max_steps=4, logging_steps=2, fast_path=fast, eval_strategy="steps", eval_steps=2
    )
    (trainer := SFTTrainer(tiny.language_model(), args, None, rows, rows)).train()
    assert tiny.logged(trainer, "tokens_per_second") == [2 * 8 / 2] * 2
    assert tiny.logged(trainer, "tokens_saved") == pytest.approx([saved] * 2)
    assert all(0.1 < peak < 100 for peak in tiny.logged(trainer, "peak_memory_gb"))


@pytest.mark.parametrize(
    ("has_bf16", "dtype", "bf16", "warns"),
    [
        (True, "float32", False, True),
        (True, "float32", True, False),
        (True, "bfloat16", False, False),
        (False, "float32", False, False),
    ],
)
def test_fp32_on_a_gpu_with_bf16_gets_one_warning(has_bf16, dtype, bf16, warns, monkeypatch, notices):
    monkeypatch.setattr(speed_options, "has_bf16", lambda _device: has_bf16)
    online.sft(online.base(), max_steps=2, bf16=bf16, model_init_kwargs={"dtype": dtype}).train()
    assert sum("Training computes in fp32" in notice and "bf16=True" in notice for notice in notices()) == warns


def running_out(model):
    def allocate_too_much(*_):
        torch.empty(2**60, dtype=torch.uint8)

    model.get_input_embeddings().register_forward_pre_hook(allocate_too_much)


def test_running_out_of_memory_names_the_knobs_that_are_not_turned_yet_in_order():
    running_out((trainer := online.sft(online.base(), eval_on_start=False)).model)
    with pytest.raises(
        RuntimeError, match=r"(?s)allocate memory.*1\. Set max_tokens_per_forward.*2\. Set gradient_checkpointing"
    ):
        trainer.train()
    with pytest.raises(RuntimeError, match=r"2\. Lower per_device_eval_batch_size"):
        trainer.evaluate()

    running_out((trainer := online.sft("base", max_tokens_per_forward=64, gradient_checkpointing=True)).model)
    with pytest.raises(RuntimeError, match=r"1\. Lower max_tokens_per_forward from 64\.\n2\. Train an adapter"):
        trainer.train()

    running_out((scorer := RewardScorer(tiny.reward_model(), tiny.tokenizer())).model)
    with pytest.raises(RuntimeError, match=r"1\. Set or lower max_tokens_per_forward"):
        scorer(["a text"])
