"""Implicit language Q-learning: reinforcement learning from rewarded examples, without sampling."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback
from transformers.trainer_utils import EvalLoopOutput

from ..data.batches import TOKEN_INPUTS, TokenBatch
from ..distributed.collectives import all_reduce_max
from ..distributed.sharding import has_shards
from ..forward.readouts.language import TokenOutputs
from ..host import select
from ..kernels.cross_entropy import IGNORE_INDEX
from ..kernels.vocabulary import token_scores
from ..losses.advantages import at_last_action
from ..losses.ilql import advantage_weighted_loss, conservative_loss, expectile_loss, q_learning_loss
from ..losses.terms import Loss
from ..models.heads.ilql import ILQL_CLASSES, PolicyWithILQLHeads
from .arguments import ILQLArguments
from .base import Inputs, StepResult
from .components.data_kinds import ILQLPipeline
from .components.model_setup import ModelKind
from .sft import SFTTrainer
from .validation import check_ranges


class ILQLTrainer(SFTTrainer):
    """Implicit language Q-learning: learns, from completions that have rewards, the Q values that steer `generate`.

    It takes the arguments of `SFTTrainer`, except for `compute_loss_func` and NEFTune. Only those that differ are
    listed here.

    Args:
        model: A language model, or its name or config. If it has no ILQL heads, `trainer.model` gets them.
        args: `TrainingArguments`, `Seq2SeqTrainingArguments` or `ILQLArguments`.
        train_dataset: Rows in the formats of `SFTTrainer`, each with a number in the column `reward`.
        data_collator: Must return `input_ids`, `attention_mask`, `labels` and `reward` [rows], as the default does.
    """

    arguments_class = ILQLArguments
    loss_columns = ("reward",)
    supported_options = ()
    uses_model_loss = False
    pipeline_class = ILQLPipeline
    model_kind = ModelKind(ILQL_CLASSES)
    args: ILQLArguments
    model: PolicyWithILQLHeads

    def loss(self, batch: TokenBatch, policy: TokenOutputs, /) -> Loss:
        args, heads, device = self.args, self.model.ilql_heads, batch.device
        states, tokens, mask = policy.hidden_states, policy.token_ids, policy.loss_mask
        sized_for = all_reduce_max(len(tokens), device) if has_shards(heads) else 0
        values, target_q = heads.value(states).to(device), heads.target_q(states, tokens).to(device)
        qs = torch.stack([head(states, tokens) for head in heads.q_heads]).to(device)
        q_log_probs = [token_scores(states, head, tokens, sized_for=sized_for)[0] for head in heads.q_heads]
        rewards = at_last_action(batch.columns["reward"], mask)
        q_loss = q_learning_loss(policy.by_row(qs), policy.by_row(values), rewards, mask, args.gamma)
        losses = {
            "q_loss": select(q_loss, mask),
            "v_loss": expectile_loss(values, target_q, args.tau),
            "cql_loss": conservative_loss(torch.stack(q_log_probs).to(device)),
            "awac_loss": advantage_weighted_loss(select(policy.logprobs, mask), target_q, values, args.awac_beta),
        }
        weights = (1.0, 1.0, args.cql_coef, args.awac_coef)
        total = torch.stack([weight * loss for weight, loss in zip(weights, losses.values(), strict=True)]).sum(0)
        return Loss(policy.by_row(total), losses | {"q": qs.flatten(), "v": values})

    def forward_batch(self, batch: TokenBatch) -> tuple[Loss, object]:
        if batch.inputs.keys() != {*TOKEN_INPUTS}:
            raise ValueError(f"A batch needs exactly {', '.join(TOKEN_INPUTS)} and reward; got {list(batch.inputs)}.")
        loss, _ = super().forward_batch(batch)
        heads = len(self.model.ilql_heads.q_heads)
        return loss, {name: each.view(heads, -1) if name == "q" else each for name, each in loss.metrics.items()}

    def evaluate_batch(
        self, model: nn.Module, inputs: Inputs, loss_only: bool, ignore_keys: list[str] | None = None
    ) -> StepResult:
        """The loss alone. Rows without a reward, such as bare prompts, are left out of it."""
        if (rewards := inputs.get("reward")) is None or inputs.get("labels") is None:
            return None, None, None
        labels = inputs["labels"].masked_fill(rewards.isnan()[:, None], IGNORE_INDEX)
        return super().evaluate_batch(model, inputs | {"labels": labels, "reward": rewards.nan_to_num()}, True)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """Run the loop of `SFTTrainer`, generating with the `beta` that the arguments now have."""
        self._set_beta()
        return super().evaluation_loop(*args, **kwargs)

    def configure_method(self) -> None:
        super().configure_method()
        check_ranges(self.args, not_negative=("cql_coef", "awac_coef", "awac_beta"))
        check_ranges(self.args, shares=("gamma", "tau", "target_update_rate"))

    def finish_setup(self) -> None:
        super().finish_setup()
        if self.compute_metrics is not None and not self.args.predict_with_generate:
            raise ValueError(
                "ILQLTrainer passes generated tokens to compute_metrics, so set predict_with_generate=True."
            )
        self._set_beta()
        self.add_callback(_KeepHeads(self._move_targets, self._set_beta))

    def _set_beta(self) -> None:
        self.model.beta = self.model.beta if self.args.beta is None else self.args.beta

    def _move_targets(self) -> None:
        if not self.divergence_guard.skipped_in_a_row:
            self.model.ilql_heads.move_targets(self.args.target_update_rate, seed=self.state.global_step)


class _KeepHeads(TrainerCallback):
    def __init__(self, move_targets: Callable[[], None], set_beta: Callable[[], None]) -> None:
        self._move_targets, self._set_beta = move_targets, set_beta

    def on_optimizer_step(self, *_args: object, **_kwargs: object) -> None:
        self._move_targets()

    def on_train_begin(self, *_args: object, **_kwargs: object) -> None:
        self._set_beta()  # A checkpoint that was just loaded has its own.

    on_train_end = on_train_begin
