"""Which attention kernel a GPU would get, and what the layers around it see of it."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn import attention as torch_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import masking_utils

from hf_rlhf_trainers.forward.attention import IMPLEMENTATION, CausalMask, packed_inputs, register_attention
from hf_rlhf_trainers.kernels.attention import sdpa
from hf_rlhf_trainers.kernels.attention.ring import ring_attention
from hf_rlhf_trainers.kernels.attention.sdpa import AttentionSettings
from hf_rlhf_trainers.packing.packed_batch import PackedBatch

from .. import tiny
from ..forward.exactness import ROWS, batched, build, errors, make
from ..naive_flash import naive_varlen, pretend_flash, pretend_flash_package, reading_past_rows
from ..simulated_device import recording_waits, simulated_device

LAYOUT = PackedBatch(**tiny.padded(ROWS))
TOKENS = LAYOUT.input_ids.shape[1]
WRONG = partial(naive_varlen, aligns_first=True)


def projections(dtypes=(torch.bfloat16,) * 3, width=8, device="cpu"):
    return [torch.randn(TOKENS, heads, width).to(device, dtype) for heads, dtype in zip((4, 2, 2), dtypes, strict=True)]


@pytest.fixture
def activate(monkeypatch):
    """Returns a function that makes a version of FlashAttention, which overrides nothing, torch's active one."""
    handle = SimpleNamespace(remove=lambda: None)
    monkeypatch.setitem(torch_attention._registry._FLASH_ATTENTION_IMPLS, "FA9", lambda: handle)
    monkeypatch.setattr(torch_attention._registry, "_FLASH_ATTENTION_ACTIVE", None)
    return partial(torch_attention.activate_flash_attention_impl, "FA9")


@pytest.fixture
def dense_calls(monkeypatch):
    """The key heads and the mask of each call of `scaled_dot_product_attention`."""
    calls, attention = [], sdpa.scaled_dot_product_attention

    def noting(query, key, value, mask, *arguments, **options):
        calls.append(SimpleNamespace(key_heads=key.shape[1], mask=mask))
        return attention(query, key, value, mask, *arguments, **options)

    monkeypatch.setattr(sdpa, "scaled_dot_product_attention", noting)
    return calls


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_a_kernel_that_reads_past_a_row_keeps_the_fast_path(kind, monkeypatch, notices):
    pretend_flash(monkeypatch, reading_past_rows)
    trainer = build("sft", make("sft", kind).bfloat16())
    assert (trainer.compute_path.strategy, notices()) == ("packed" if kind == "llama" else "shared_states", [])


@pytest.mark.parametrize("projection", ["q_proj", "k_proj", "v_proj"])
def test_a_faint_leak_into_attention_is_still_found(projection, monkeypatch):
    pretend_flash(monkeypatch, reading_past_rows)
    model = make("sft", "llama").bfloat16()
    leaking = getattr(model.model.layers[0].self_attn, projection)

    def leak(_module, _inputs, states):
        earlier = states.roll(1, dims=1)  # Unlike a slice or a convolution, this shows only in the NaN that it carries.
        earlier[:, 0] = 0
        return states + 1e-3 * earlier

    leaking.register_forward_hook(leak)
    assert "LlamaAttention mixes tokens outside attention" in build("sft", model).compute_path.reason


@pytest.mark.parametrize("version", [3, 4])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_model_gets_the_kernel_that_it_was_loaded_with(version, kind, monkeypatch, notices):
    own_calls, torch_calls = pretend_flash_package(monkeypatch, version), pretend_flash(monkeypatch)
    model = make("sft", kind).bfloat16()
    model.config._attn_implementation = f"flash_attention_{version}"
    trainer = build("sft", model)
    assert trainer.compute_path.fast
    own_calls.clear()
    loss = batched(trainer)
    queries = (TOKENS, TOKENS - 3 - 3 - 1)  # In the last layer, less those at positions 0 to 2, which predict no label.
    assert (own_calls, torch_calls, notices()) == ([(count, len(LAYOUT.ragged_rows)) for count in queries], [], [])
    assert loss.item() == pytest.approx(batched(build("sft", make("sft", kind))).item(), rel=2e-3)


@pytest.mark.parametrize(
    ("name", "is_used"),
    [
        ("kernels-community/vllm-flash-attn3", True),
        ("kernels-community/flash-attn4@v2", True),
        ("flash_attention_2", False),
    ],
)
def test_kernels_from_the_hub_count_too_and_version_2_is_left_to_torch(name, is_used):
    model = make("sft", "llama")
    model.config._attn_implementation = name
    attention = packed_inputs(model, LAYOUT, lambda settings: settings.implementation)["packed_attention"]
    assert attention(AttentionSettings()) == (name if is_used else None)


def refusing(*_, **__):
    raise AssertionError("Unsupported compute capability")


@pytest.mark.parametrize(("kernel", "fault"), [(WRONG, "differs"), (refusing, "fails")])
def test_torchs_kernel_steps_in_for_a_models_own(kernel, fault, monkeypatch, notices):
    pretend_flash_package(monkeypatch, 4, kernel)
    pretend_flash(monkeypatch)
    inputs, settings = projections(), AttentionSettings(implementation="flash_attention_4")
    expected = sdpa.attend(*inputs, LAYOUT, AttentionSettings())
    assert all(torch.equal(sdpa.attend(*inputs, LAYOUT, settings), expected) for _ in range(2))
    assert [f"of flash_attention_4, because it {fault}" in notice for notice in notices()] == [True]


def test_a_version_that_is_activated_later_is_tested_too(activate, dense_calls, monkeypatch, notices):
    def kernel(*arguments, **options):
        return (WRONG if torch_attention.current_flash_attention_impl() else naive_varlen)(*arguments, **options)

    pretend_flash(monkeypatch, kernel)
    inputs = projections()
    expected = sdpa.attend(*inputs, LAYOUT, AttentionSettings())
    activate()
    torch.testing.assert_close(sdpa.attend(*inputs, LAYOUT, AttentionSettings()), expected, atol=0.02, rtol=0)
    assert ["of FA9, because it differs" in notice for notice in notices()] == [True]
    assert {call.mask is None for call in dense_calls} == {False}  # Or torch would choose the same version here.


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_an_active_version_gets_padded_rows_only_without_dropout(dropout, activate, dense_calls, monkeypatch):
    pretend_flash(monkeypatch)
    activate()
    sdpa.padded(*projections(), LAYOUT, AttentionSettings(dropout=dropout))
    assert [call.mask is None for call in dense_calls] == [not dropout]


def test_sinks_are_right_under_the_mask_that_rules_out_an_active_version(activate):
    inputs, settings = projections([torch.float32] * 3), AttentionSettings(sinks=torch.randn(4))
    expected = sdpa.attend(*inputs, LAYOUT, settings)
    activate()
    torch.testing.assert_close(sdpa.attend(*inputs, LAYOUT, settings), expected)


@pytest.mark.parametrize("settings", [{"chunk": 3}, {"softcap": 2.0}, {"sinks": torch.zeros(4)}], ids=str)
def test_a_ring_refuses_what_its_kernels_would_leave_out(settings):
    with pytest.raises(ValueError, match="Set ring_attention_size=1"):
        ring_attention(*projections(), LAYOUT, AttentionSettings(**settings))


def flash_would_take(parameters, is_ampere):
    """torch's rule on CUDA, which a build for the CPU lacks."""
    tensors = (parameters.query, parameters.key, parameters.value)
    fits = {each.dtype for each in tensors} == {torch.bfloat16} and parameters.query.shape[-1] <= 256
    return is_ampere and fits and parameters.attn_mask is None and parameters.enable_gqa


# How a call differs from a plain one in bf16, and whether its heads may then stay grouped.
GROUPED = {
    "plain": ({}, True),
    "fp32": ({"dtypes": [torch.float32] * 3}, False),
    "fp32 under autocast": ({"dtypes": [torch.float32, torch.float32, torch.bfloat16], "autocast": True}, True),
    "wide heads": ({"width": 512}, False),
    "a window": ({"window": 3}, False),
    "chunks": ({"chunk": 3}, False),
    "sinks": ({"sinks": torch.zeros(4)}, True),
    "sinks that make heads too wide": ({"sinks": torch.zeros(4), "width": 256}, False),
}


def attend_padded(device, dtypes=(torch.bfloat16,) * 3, width=64, autocast=False, **settings):
    layout = PackedBatch(**{name: each.to(device) for name, each in tiny.padded(ROWS).items()})
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        return sdpa.padded(*projections(dtypes, width, device), layout, AttentionSettings(**settings))


@pytest.mark.parametrize("is_ampere", [True, False])
@pytest.mark.parametrize(("case", "stays_grouped"), GROUPED.values(), ids=GROUPED)
def test_heads_stay_grouped_only_for_flash_attention(case, stays_grouped, is_ampere, dense_calls, monkeypatch):
    monkeypatch.setattr(sdpa, "can_use_flash_attention", partial(flash_would_take, is_ampere=is_ampere))
    with simulated_device() as device:
        attend_padded(device, **case)
    assert [call.key_heads for call in dense_calls] == [2 if stays_grouped and is_ampere else 4]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("case", [case for case, _ in GROUPED.values()], ids=GROUPED)
def test_a_gpu_has_a_fused_kernel_for_grouped_heads(case):
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("needs bf16")
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        assert attend_padded(torch.device("cuda"), **case).isfinite().all()


@pytest.mark.parametrize(
    ("kind", "create", "expected", "count"),
    [
        ("mistral", masking_utils.create_sliding_window_causal_mask, CausalMask(window=14), 0),
        ("llama4_text", masking_utils.create_chunked_causal_mask, CausalMask(chunk=16), 1),
    ],
)
def test_a_masks_rule_is_read_on_the_host_if_it_can_be(kind, create, expected, count):
    register_attention()
    config = tiny.config(kind, attn_implementation=IMPLEMENTATION)
    with simulated_device() as device, recording_waits() as waits:
        assert create(config, torch.ones(1, 5, 8, device=device), torch.ones(1, 5, device=device), None) == expected
    assert len(waits) == count, waits


@pytest.mark.parametrize("backend", [sdpa.padded, sdpa.variable_length])
@pytest.mark.parametrize("settings", [{}, {"window": 3}, {"chunk": 3}, {"softcap": 2.0}, {"sinks": torch.zeros(4)}])
def test_attention_does_not_wait_for_the_device(backend, settings):
    with simulated_device() as device:
        layout = PackedBatch(**{name: each.to(device) for name, each in tiny.padded(ROWS).items()})
        inputs = [each.requires_grad_() for each in projections(device=device)]
        settings = {name: each.to(device) if name == "sinks" else each for name, each in settings.items()}
        backend(*inputs, layout, AttentionSettings(**settings))  # The layout makes its indices once.
        with recording_waits() as waits:
            backend(*inputs, layout, AttentionSettings(**settings)).sum().backward()
    assert waits == []


def test_a_compiled_attention_block_serves_every_layout():
    def counting(graph, _inputs):
        graphs.append(graph)
        return graph

    trainer, graphs, counts = build("sft", make("sft", "llama", num_hidden_layers=1)), [], []
    assert trainer.compute_path.fast
    trainer.model.model.layers[0].self_attn.compile(backend=counting, dynamic=True)
    for rows in (ROWS, ROWS[:3], ROWS[2:], [row * 2 for row in ROWS]):
        batched(trainer, rows=rows)
        counts.append(len(graphs))
    assert counts == [2] * 4  # What comes before attention, and what comes after.
    assert max(errors(trainer)) < 1e-4
