"""The passes of KTO: a batch's responses and its mismatched ones, under the policy and under the reference."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...data.feedback import FeedbackBatch
from ...distributed.collectives import everywhere
from ...forward.readouts.language import LogProbs
from ...forward.runner import ModelRunner
from ...forward.splitting import BatchSplitter
from ...host import on_host
from .reference import Reference


@dataclass(frozen=True)
class FeedbackOutputs:
    """What a language model and its reference make of a batch. All are sums over a response's tokens, [responses].

    Attributes:
        log_probs: Under the policy.
        log_ratios: Those minus the reference's.
        mismatched_log_ratios: The same for the mismatched responses, without gradient; or [0] if there are none.
        entropy: Without gradient.
        mean_logits: Likewise, or None unless the readout asks for `statistics`.
    """

    log_probs: Tensor
    log_ratios: Tensor
    mismatched_log_ratios: Tensor
    entropy: Tensor
    mean_logits: Tensor | None = None


def score_feedback(
    batch: FeedbackBatch, runner: ModelRunner, reference: Reference, readout: LogProbs, keep_apart: bool
) -> FeedbackOutputs:
    """Run a batch. With `keep_apart`, the policy's last pass holds no mismatched response, even to share a prompt."""
    tokens, count = batch.tokens, len(batch.labels)
    rows, cached = len(tokens.target_counts), reference.cached(tokens, runner.model)
    is_joint = rows == count or (not keep_apart and _is_cheaper_together(batch, runner))

    def summed() -> dict[str, Tensor]:
        if is_joint and cached is None:
            policy, by_token = reference.with_policy(runner, tokens, readout)
            log_probs, references = policy.logprobs.sum(1), by_token.sum(1)
        else:
            references = reference.logprobs(runner, tokens).sum(1) if cached is None else cached
            own, others = tokens, []
            if not is_joint:
                splitter = BatchSplitter(replace(tokens, groups=None), runner.tested_path)
                own, mismatched = (splitter.part(each).batch for each in (range(count), range(count, rows)))
                with torch.no_grad():
                    others.append(runner.forward(mismatched, LogProbs()).logprobs.sum(1))
            policy = runner.forward(own, readout)
            log_probs = torch.cat([policy.logprobs.sum(1), *others])
        log_ratios = log_probs - references
        sums = {"log_probs": log_probs[:count], "log_ratios": log_ratios[:count]}
        sums |= {
            "mismatched_log_ratios": log_ratios[count:].detach(),
            "entropy": policy.entropy[:count].detach().sum(1),
        }
        return sums if policy.mean_logits is None else sums | {"mean_logits": policy.mean_logits[:count].sum(1)}

    return FeedbackOutputs(**runner.redirect(summed))


def _is_cheaper_together(batch: FeedbackBatch, runner: ModelRunner) -> bool:
    """One pass saves reading the prompts again, but its backward costs about two passes of the mismatched tokens."""
    if not torch.is_grad_enabled():
        return True
    tokens, count = batch.tokens, len(batch.labels)
    answers = int(on_host(tokens.target_counts)[count:].sum())
    prompts = (int(on_host(tokens.attention_mask)[-count:].sum()) - answers) * len(batch.example_labels) / count
    return everywhere(runner.tested_path.fast and prompts >= 2 * answers, runner.model, tokens.device)
