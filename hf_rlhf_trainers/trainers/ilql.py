"""Implicit language Q-learning: reinforcement learning from rewarded examples, without sampling."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from ..data.processors.ilql import ILQLProcessor
from ..distributed.collectives import all_reduce_max
from ..distributed.sharding import has_shards
from ..forward.actions import ActionRunner, TokenOutputs
from ..introspection import vocabulary_size
from ..kernels.cross_entropy import IGNORE_INDEX
from ..kernels.log_probs import chunked_log_probs
from ..losses.advantages import at_last_action
from ..losses.ilql import advantage_weighted_loss, conservative_loss, expectile_loss, q_learning_loss
from ..models.heads.ilql import AutoModelForCausalLMWithILQLHeads, AutoModelForSeq2SeqLMWithILQLHeads
from ..rollouts.buffer import TOKEN_COLUMNS
from .arguments import ILQLArguments
from .base.predictions import Rows
from .base.terms import TermsMixin
from .sft import SFTTrainer
from .validation import check_ranges, refuse_data_parallel, refuse_options


class ILQLTrainer(SFTTrainer, TermsMixin):
    """An `SFTTrainer` whose rows also have a `reward`, from which it learns the Q values that steer `generate`.

    It takes the arguments of `SFTTrainer`, but no `compute_loss_func` and no NEFTune. These differ:

    Args:
        model: A language model with or without ILQL heads, a name or a config. `trainer.model` always has the heads.
        args: `TrainingArguments`, `Seq2SeqTrainingArguments` or `ILQLArguments`.
        data_collator: Must return `input_ids`, `attention_mask`, `labels` and `reward` [rows], as the default does.
    """

    _arguments_class = ILQLArguments
    _encoder_class = ILQLProcessor
    _model_reads_whole_batch = False
    _head_classes = (AutoModelForCausalLMWithILQLHeads, AutoModelForSeq2SeqLMWithILQLHeads)

    @wraps(SFTTrainer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        refuse_data_parallel(self)
        if self.compute_metrics is not None and not self.args.predict_with_generate:
            raise ValueError("ILQLTrainer gives compute_metrics generated tokens, so set predict_with_generate=True.")
        self.model_accepts_loss_kwargs = False
        self.add_callback(_KeepHeads(lambda: bool(self._skipped.in_a_row)))

    def _check_options(self, args: Any, compute_loss_func: Any, neftune_noise_alpha: float | None) -> None:
        super()._check_options(args, compute_loss_func, neftune_noise_alpha)
        refuse_options(args, "ILQLTrainer", compute_loss_func, neftune_noise_alpha)
        check_ranges(args, not_negative=("cql_coef", "awac_coef", "awac_beta"))
        check_ranges(args, shares=("gamma", "tau", "target_update_rate"))

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The loss of a batch of episodes. With `return_outputs`, also its terms, with an entry for each action."""
        if inputs.keys() != {*TOKEN_COLUMNS, "reward"}:
            raise ValueError(
                f"A batch needs exactly {', '.join(TOKEN_COLUMNS)} and reward; this one has {list(inputs)}."
            )
        batch = self._with_valid_ids({name: inputs[name] for name in TOKEN_COLUMNS})
        fast = self._packs(model, batch)
        terms = dict(model(within=lambda: self._terms(self._runner.actions(batch, fast), inputs["reward"])))
        self._row_nll, self._row_losses = terms.pop("row_nll"), terms.pop("row_losses")
        loss = self.normalize_loss(terms.pop("total"), self._count_items(inputs), num_items_in_batch)
        if self.model.training:
            self._means.add(terms)
        return (loss, terms) if return_outputs else loss

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Run the loop of `SFTTrainer`, generating with the `beta` that the arguments now have."""
        _set_beta(self.model, self.args)
        return super().evaluation_loop(*args, **kwargs)

    def _likelihood_rows(self, inputs: dict[str, Any], loss: Tensor | None) -> Rows:
        rows = super()._likelihood_rows(inputs, loss)
        return rows and [{**row, "loss": each} for row, each in zip(rows, self._row_losses.tolist(), strict=True)]

    def _summarize(self, rows: Rows) -> dict[str, float | None]:
        actions = sum(row.get("tokens", 0) for row in rows)
        return super()._summarize(rows) | {
            "loss": sum(row.get("loss", 0) for row in rows) / actions if actions else None
        }

    def _terms(self, actions: TokenOutputs, rewards: Tensor) -> dict[str, Tensor]:
        args, heads, (mask, tokens, log_probs, _, states) = self.args, self.model.head, actions
        sized_for = all_reduce_max(len(tokens), mask.device) if has_shards(heads) else 0
        values, target_q = heads.value(states).to(mask.device), heads.target_q(states, tokens).to(mask.device)
        qs = torch.stack([head(states, tokens) for head in heads.q_heads]).to(mask.device)
        q_log_probs = torch.stack(
            [chunked_log_probs(states, head, tokens, sized_for=sized_for)[0] for head in heads.q_heads]
        )
        rewards = at_last_action(rewards, mask)
        losses = {
            "q_loss": q_learning_loss(actions.by_row(qs), actions.by_row(values), rewards, mask, args.gamma)[mask],
            "v_loss": expectile_loss(values, target_q, args.tau),
            "cql_loss": conservative_loss(q_log_probs.to(mask.device)),
            "awac_loss": advantage_weighted_loss(log_probs, target_q, values, args.awac_beta),
        }
        weights = (1.0, 1.0, args.cql_coef, args.awac_coef)
        totals = torch.stack([weight * loss for weight, loss in zip(weights, losses.values(), strict=True)]).sum(0)
        rows = {"row_nll": -actions.by_row(log_probs).sum(1), "row_losses": actions.by_row(totals).sum(1)}
        return {
            "total": totals.sum(),
            **{name: each.detach() for name, each in (losses | {"q": qs, "v": values} | rows).items()},
        }

    def _teacher_force(
        self, model: nn.Module, inputs: dict[str, Any], loss_only: bool, ignore_keys: list[str] | None
    ) -> tuple[Tensor | None, Any, Any]:
        """Rows without a reward, such as bare prompts, are left out of the loss."""
        self._row_nll, rewards = None, inputs.pop("reward", None)
        if rewards is None or inputs.get("labels") is None:
            return None, None, None
        inputs["labels"] = inputs["labels"].masked_fill(rewards.isnan()[:, None], IGNORE_INDEX)
        batch = {**inputs, "reward": rewards.nan_to_num()}
        with torch.no_grad(), self.compute_loss_context_manager():
            _, items = self.get_batch_samples(iter([batch]), 1, self.args.device)
            return self.compute_loss(model, batch, num_items_in_batch=items), None, None

    def _count_items(self, batch: Mapping[str, Any]) -> Tensor:
        return (self._targets(batch["labels"]) != IGNORE_INDEX).sum()

    def _make_runner(self) -> ActionRunner:
        return ActionRunner(self.model)

    @property
    def _extra_columns(self) -> tuple[str, ...]:
        return (*super()._extra_columns, "reward")

    def _checks_token_ids(self, is_file: bool) -> bool:
        return True

    def _wrapped(self, model: Any) -> Any:
        model = super()._wrapped(model)
        _set_beta(model, self.args)
        return model

    def _fit_vocabulary(self, model: Any) -> list[int]:
        size, new_ids = vocabulary_size(model), super()._fit_vocabulary(model)
        if vocabulary_size(model) != size:
            raise ValueError("The chat template brings new tokens, which the Q heads lack. Fine-tune with it first.")
        return new_ids


class _KeepHeads(TrainerCallback):
    def __init__(self, step_was_skipped: Callable[[], bool]) -> None:
        self._step_was_skipped = step_was_skipped

    def on_optimizer_step(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        if not self._step_was_skipped():
            model.head.move_targets(args.target_update_rate, seed=state.global_step)

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        _set_beta(model, args)  # A checkpoint that was just loaded has its own.

    on_train_end = on_train_begin


def _set_beta(model: Any, args: Any) -> None:
    model.beta = model.beta if args.beta is None else args.beta
