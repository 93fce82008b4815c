"""FlashAttention's documented rule in plain torch, for the machines on which the kernel itself cannot run."""

import functools
from itertools import pairwise

import torch

from hf_rlhf_trainers.kernels.attention import varlen


def naive_varlen(
    query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, scale, window_size, **options
):
    assert query.dtype == key.dtype == value.dtype in (torch.bfloat16, torch.float16)
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
    assert (cu_seqlens_q[-1], cu_seqlens_k[-1]) == (len(query), len(key))
    groups, (left, right), outputs = query.shape[1] // key.shape[1], window_size, []
    assert groups == 1 or options["enable_gqa"]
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
    monkeypatch.setattr(varlen, "_passes_test", functools.cache(varlen._passes_test.__wrapped__))
    return calls
