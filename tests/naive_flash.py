"""FlashAttention's documented rule in plain torch, for the machines on which the kernel itself cannot run."""

import functools
import sys
from itertools import pairwise
from types import ModuleType

import torch
from transformers import modeling_flash_attention_utils

from hf_rlhf_trainers.kernels.attention import varlen


def naive_varlen(
    query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, scale, window_size, **options
):
    assert query.dtype == key.dtype == value.dtype in (torch.bfloat16, torch.float16)
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
    assert (cu_seqlens_q[-1], cu_seqlens_k[-1]) == (len(query), len(key))
    groups, (left, right), outputs = query.shape[1] // key.shape[1], window_size, []
    assert options.get("enable_gqa") or not varlen._GROUPED_HEADS
    with torch.autocast(query.device.type, enabled=False):
        for queries, keys in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
            q = query[slice(*queries)].float()
            k, v = (each[slice(*keys)].float().repeat_interleave(groups, 1) for each in (key, value))
            first = 0 if options.get("aligns_first") else len(k) - len(q)
            distance = torch.arange(first, first + len(q))[:, None] - torch.arange(len(k))
            hidden = (distance < -right) | (distance > (len(k) if left < 0 else left))
            logits = torch.einsum("qhw,khw->hqk", q, k) * (scale or q.shape[-1] ** -0.5)
            outputs.append(torch.einsum("hqk,khw->qhw", logits.masked_fill(hidden, -torch.inf).softmax(-1), v))
    return torch.cat(outputs).to(query.dtype)


def pretend_flash(monkeypatch, kernel=naive_varlen):
    """Have the CPU take the path of a GPU, with `kernel` at its end. Returns the list of its calls' arguments."""
    calls = []

    def counted(*arguments, **options):
        calls.append(arguments)
        return kernel(*arguments, **options)

    monkeypatch.setattr(varlen.varlen, "varlen_attn", counted)
    monkeypatch.setattr(varlen, "_has_kernel", lambda device: True)
    _forget(monkeypatch, "_passes_test")
    return calls


def pretend_flash_operators(monkeypatch):
    """The same for the operators below it, whose backward works from the output and log-sum-exp that it is given."""

    def logits(query, key, cu_seqlens_q, cu_seqlens_k, *_, scale, window_size_left, window_size_right):
        queries, keys = torch.arange(len(query)), torch.arange(len(key))
        rows = torch.bucketize(queries, cu_seqlens_q, right=True)
        distance = (queries - cu_seqlens_q[rows] + cu_seqlens_k[rows])[:, None] - keys
        hidden = (distance < -window_size_right) | (keys < cu_seqlens_k[rows - 1, None])
        hidden |= distance > (len(key) if window_size_left < 0 else window_size_left)
        products = torch.einsum("qhw,khw->hqk", query.float(), ungrouped(key, query))
        return (products * (scale or query.shape[-1] ** -0.5)).masked_fill(hidden, -torch.inf)

    def ungrouped(tensor, query):
        return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], 1)

    @torch.autocast("cpu", enabled=False)
    def forward(query, key, value, *sizes, **options):
        calls.append(len(query))
        each = logits(query, key, *sizes, **options)
        output = torch.einsum("hqk,khw->qhw", each.softmax(-1), ungrouped(value, query))
        return output.to(query.dtype), each.logsumexp(-1), *[torch.empty(0)] * 3

    @torch.autocast("cpu", enabled=False)
    @torch.enable_grad()
    def backward(gradient, query, key, value, output, lse, *sizes, **options):
        query, key, value = inputs = [each.detach().requires_grad_() for each in (query, key, value)]
        weights = (logits(query, key, *sizes, **options) - lse[..., None]).exp()
        along_values = torch.einsum("qhw,khw->hqk", gradient.float(), ungrouped(value, query))
        along_output = (gradient.float() * output).sum(-1).T[..., None].detach()
        return torch.autograd.grad((weights * (along_values - along_output)).sum(), inputs)

    calls = []
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", forward)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_backward", backward)
    monkeypatch.setattr(varlen, "_has_kernel", lambda device: True)
    _forget(monkeypatch, "_passes_test")
    return calls


def reading_past_rows(query, key, value, *bounds, **options):
    """As versions 3 and 4 do: values beyond a row's end get a weight of 0, which does not hide a NaN."""
    return naive_varlen(query, key, value, *bounds, **options) + 0 * value.sum()


def pretend_flash_package(monkeypatch, version, kernel=reading_past_rows):
    """Let transformers find the package of that version of FlashAttention. Returns the sizes of its calls."""
    calls, no_limit = [], {3: -1, 4: None}[version]

    def flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        causal,
        window_size=(no_limit,) * 2,
    ):
        calls.append((len(q), len(k)))
        window = (-1 if window_size[0] == no_limit else window_size[0], 0 if causal else len(k))
        bounds = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        output = kernel(q, k, v, *bounds, scale=softmax_scale, window_size=window, enable_gqa=True)
        return output if version == 3 else (output, None)

    package = ModuleType({3: "flash_attn_interface", 4: "flash_attn.cute"}[version])
    vars(package).update(
        flash_attn_varlen_func=flash_attn_varlen_func, flash_attn_func=None, flash_attn_with_kvcache=None
    )
    monkeypatch.setitem(sys.modules, package.__name__, package)
    monkeypatch.setattr(modeling_flash_attention_utils, "_loaded_implementation", None)
    _forget(monkeypatch, "_load", "_passes_test")
    return calls


def _forget(monkeypatch, *names):
    for name in names:
        monkeypatch.setattr(varlen, name, functools.cache(getattr(varlen, name).__wrapped__))
