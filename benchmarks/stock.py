"""Each method on the stock `Trainer`, as a careful user would write it, for padded and for padding-free batches.

An example is a list of sequences with `input_ids` and `labels`: one, a pair with the better first, or a group.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import varlen
from torch.nn.functional import cross_entropy, logsigmoid, pad

FLASH_ATTENTION = "varlen"  # transformers takes any name with "flash" in it for one of its own.
_TAKES_GROUPED_HEADS = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters


def flash_attention(
    _module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: None, scaling: float, **batch: Any
) -> tuple[Tensor, None]:
    """What `flash_attention_2` does with a padding-free batch, by torch's copy of the kernel.

    With `sdpa` such a batch gets a mask over all pairs of its tokens, which would make it too easy to beat.
    """
    options = {"enable_gqa": True} if _TAKES_GROUPED_HEADS else {}
    query, key, value = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
    if not options:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    sizes = [batch[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")]
    return varlen.varlen_attn(query, key, value, *sizes, scale=scaling, window_size=(-1, 0), **options)[None], None


transformers.AttentionInterface.register(FLASH_ATTENTION, flash_attention)


@dataclass
class Collator:
    """All the examples' sequences, through one of transformers' collators. Any `reward`s become `rewards`."""

    tokenizer: transformers.PreTrainedTokenizerBase
    padding_free: bool

    def __call__(self, examples: list[list[dict[str, Any]]]) -> dict[str, Any]:
        rows = [{name: row[name] for name in ("input_ids", "labels")} for example in examples for row in example]
        if self.padding_free:
            batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows)
        else:
            batch = dict(transformers.DataCollatorForSeq2Seq(self.tokenizer)(rows))
        if "reward" in examples[0][0]:
            batch["rewards"] = torch.tensor([[row["reward"] for row in example] for example in examples])
        return batch


class RewardTrainer(transformers.Trainer):
    """Bradley-Terry on a sequence classifier."""

    def compute_loss(self, model: Any, inputs: dict[str, Any], **_: Any) -> Tensor:
        del inputs["labels"]
        if "attention_mask" in inputs:
            scores = model(**inputs).logits
        else:  # The classifier would score the last sequence alone.
            with self.accelerator.autocast():
                scores = model.score(model.base_model(**inputs).last_hidden_state[0, inputs["cu_seq_lens_q"][1:] - 1])
        chosen, rejected = scores.float().view(-1, 2).T
        return -logsigmoid(chosen - rejected).mean()


class DPOTrainer(transformers.Trainer):
    """The sigmoid loss with a beta of 0.1, and a reference that runs at every step."""

    def __init__(self, *stock: Any, ref_model: nn.Module) -> None:
        super().__init__(*stock)
        self.ref_model = ref_model.eval()

    def compute_loss(self, model: Any, inputs: dict[str, Any], **_: Any) -> Tensor:
        with torch.no_grad(), self.accelerator.autocast():
            reference, _ = _log_probs(self.ref_model, inputs)
        policy, sequences = _log_probs(model, inputs)
        count = len(inputs["labels"]) if "attention_mask" in inputs else len(inputs["cu_seq_lens_q"]) - 1
        chosen, rejected = policy.new_zeros(count).index_add(0, sequences, policy - reference).view(-1, 2).T
        return -logsigmoid(0.1 * (chosen - rejected)).mean()


class GRPOTrainer(transformers.Trainer):
    """One update on completions of the policy itself, so that the ratio is 1, averaged over all their tokens."""

    def compute_loss(self, model: Any, inputs: dict[str, Any], **_: Any) -> Tensor:
        rewards = inputs.pop("rewards")
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        policy, sequences = _log_probs(model, inputs)
        return -((policy - policy.detach()).exp() * advantages.flatten()[sequences]).mean()


def _log_probs(model: nn.Module, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Each labelled token's log-probability, and its sequence. Logits are kept only in columns that have a label."""
    targets = pad(inputs["labels"][:, 1:], (0, 1), value=-100)
    columns = (targets != -100).any(0).nonzero()[:, 0]
    rows, kept = (targets[:, columns] != -100).nonzero(as_tuple=True)
    logits = model(**{name: inputs[name] for name in inputs if name != "labels"}, logits_to_keep=columns).logits
    sequences = rows if "attention_mask" in inputs else (inputs["position_ids"][0] == 0).cumsum(0)[columns] - 1
    return -cross_entropy(logits[rows, kept].float(), targets[rows, columns[kept]], reduction="none"), sequences
