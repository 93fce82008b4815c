"""FlashAttention's documented rule in plain torch, for the machines on which the kernel itself cannot run."""

import functools
from itertools import pairwise

import torch

from hf_rlhf_trainers.packing import flash


def naive_varlen(
    query, key, value, query_bounds, key_bounds, most_queries, most_keys, *, scale, window_size, **options
):
    assert query.dtype == key.dtype == value.dtype in (torch.bfloat16, torch.float16)
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert (most_queries, most_keys) == (query_bounds.diff().max(), key_bounds.diff().max())
    assert (query_bounds[-1], key_bounds[-1]) == (len(query), len(key))
    groups, (left, right), outputs = query.shape[1] // key.shape[1], window_size, []
    assert groups == 1 or options["enable_gqa"]
    with torch.autocast(query.device.type, enabled=False):
        for queries, keys in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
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

    monkeypatch.setattr(flash.varlen, "varlen_attn", counted)
    monkeypatch.setattr(flash, "_has_kernel", lambda device: True)
    monkeypatch.setattr(flash, "_passes_test", functools.cache(flash._passes_test.__wrapped__))
    return calls
