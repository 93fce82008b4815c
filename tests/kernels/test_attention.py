import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from hf_rlhf_trainers.kernels.attention import sdpa
from hf_rlhf_trainers.kernels.attention.fused import fused_backward, fused_forward
from hf_rlhf_trainers.kernels.attention.sdpa import AttentionSettings
from hf_rlhf_trainers.packing.packed_batch import PackedBatch

from .. import tiny


@pytest.mark.parametrize("backend", ["variable_length", "padded"])
@pytest.mark.parametrize("window", [None, 3])
def test_attention_equals_one_row_at_a_time(backend, window, monkeypatch):
    monkeypatch.setenv("HF_RLHF_ATTENTION", backend)
    for seed in range(20):
        batch = tiny.padded(tiny.random_rows(seed))
        layout = PackedBatch(**batch)
        query, key, value = (torch.randn(layout.input_ids.shape[1], heads, 8) for heads in (4, 2, 2))
        output = sdpa.attend(query, key, value, layout, AttentionSettings(window))
        for index, real in zip(layout.token_index, batch["attention_mask"].bool(), strict=True):
            if length := int(real.sum()):
                q, k, v = (tensor[index[real]].transpose(0, 1) for tensor in (query, key, value))
                mask = torch.ones(length, length).tril().triu(1 - (window or length)).bool()
                expected = scaled_dot_product_attention(q, k.repeat_interleave(2, 0), v.repeat_interleave(2, 0), mask)
                torch.testing.assert_close(output[index[real]], expected.transpose(0, 1))


def naive_attention(query, key, value, window=None, chunk=None, softcap=None, sinks=None):
    """One row [tokens, heads, width], one query at a time."""
    key, value, outputs = key.repeat_interleave(2, 1), value.repeat_interleave(2, 1), []
    for at in range(len(query)):
        first = max(at + 1 - (window or at + 1), at - at % chunk if chunk else 0)
        logits = torch.einsum("hw,khw->hk", query[at], key[first : at + 1]) / query.shape[-1] ** 0.5
        weights = (softcap * (logits / softcap).tanh() if softcap else logits).exp()
        total = weights.sum(1) + (0 if sinks is None else sinks.exp())
        outputs.append(torch.einsum("hk,khw->hw", weights / total[:, None], value[first : at + 1]))
    return torch.stack(outputs)


@pytest.mark.parametrize("backend", ["variable_length", "padded"])
@pytest.mark.parametrize(
    ("width", "has_sinks", "settings"),
    [
        (8, False, {"chunk": 3}),
        (8, False, {"softcap": 0.7}),
        (8, True, {}),
        (8, True, {"window": 3}),
        (8, True, {"softcap": 0.7, "window": 3}),
        (512, False, {}),
    ],
)
def test_chunks_caps_sinks_and_wide_heads_equal_the_naive_computation(backend, width, has_sinks, settings, monkeypatch):
    monkeypatch.setenv("HF_RLHF_ATTENTION", backend)
    monkeypatch.setattr(sdpa, "_CAPPED_TILE", 4)
    for seed in range(6):
        layout = PackedBatch(**tiny.padded(rows := tiny.random_rows(seed)))
        inputs = [torch.randn(layout.input_ids.shape[1], heads, width, requires_grad=True) for heads in (4, 2, 2)]
        sinks = torch.randn(4, requires_grad=True) if has_sinks else None
        output = sdpa.attend(*inputs, layout, AttentionSettings(**settings, sinks=sinks))
        paths = [index[: len(row)] for index, row in zip(layout.token_index, rows, strict=True) if row]
        naive = [naive_attention(*(each[path] for each in inputs), **settings, sinks=sinks) for path in paths]
        found, expected = (
            (each, torch.autograd.grad(each.sin().sum(), inputs + [sinks] * has_sinks))
            for each in (output[torch.cat(paths)], torch.cat(naive))
        )
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))],
)
@pytest.mark.parametrize("visible", [True, False, torch.ones(5, 5, dtype=torch.bool).tril(-1)])
def test_the_fused_kernels_equal_the_naive_computation(device, visible):
    query, key, value = (torch.randn(5, heads, 8, device=device, requires_grad=True) for heads in (4, 2, 2))
    mask = (
        visible if isinstance(visible, torch.Tensor) else torch.ones(5, 5, dtype=torch.bool).tril(0 if visible else 5)
    )
    mask, visible = mask.to(device), visible.to(device) if isinstance(visible, torch.Tensor) else visible
    seeing = mask.any(1)
    logits = 0.3 * torch.einsum("qhw,khw->qhk", query, key.repeat_interleave(2, 1))
    logits = logits.masked_fill(~mask[:, None], -torch.inf)
    expected = torch.einsum("qhk,khw->qhw", logits[seeing].softmax(-1), value.repeat_interleave(2, 1))
    gradient = torch.randn_like(query)

    with torch.no_grad():
        output, lse = fused_forward(query, key, value, visible, 0.3)
        found = fused_backward(query, key, value, visible, 0.3, gradient, output, lse.nan_to_num(neginf=0))
    torch.testing.assert_close((output[seeing], lse), (expected, logits.logsumexp(-1)), rtol=1e-4, atol=1e-4)
    assert not output[~seeing].any()
    torch.testing.assert_close(
        found, torch.autograd.grad(expected, (query, key, value), gradient[seeing]), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("visible", [True, False, torch.ones(5, 5, dtype=torch.bool, device="meta")])
def test_the_cuda_kernels_take_these_arguments(visible):
    """Without a GPU, their shape functions are all that can run."""
    query, key, value = (torch.empty(5, heads, 8, device="meta") for heads in (4, 2, 2))
    output, lse = fused_forward(query, key, value, visible, 0.3)
    gradients = fused_backward(query, key, value, visible, 0.3, output, output, lse)
    assert [each.shape for each in (output, lse, *gradients)] == [
        query.shape,
        (5, 4),
        query.shape,
        key.shape,
        key.shape,
    ]
