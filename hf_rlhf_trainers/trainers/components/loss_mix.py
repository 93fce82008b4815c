"""The weighted sum of losses that `DPOArguments` ask for."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...losses.log_ratios import F_DIVERGENCES
from ...losses.preference import PairwiseLoss, PairwiseOptions, Responses
from ..arguments import DPOArguments
from ..validation import check_ranges


class LossMix:
    """The losses that `args` name, out of those `offered` and sft. Raises if one cannot be computed as they ask.

    Attributes:
        names: The `loss_type`, as a list.
        needs_reference: Whether any of them reads a reference.
        sft_weight: That of the best responses' cross-entropy, which is the trainer's to compute.
    """

    def __init__(self, args: DPOArguments, offered: Mapping[str, PairwiseLoss], label_smoothing: float) -> None:
        names = [args.loss_type] if isinstance(args.loss_type, str) else list(args.loss_type or ["sigmoid"])
        weights = [1.0] * len(names) if args.loss_weights is None else args.loss_weights
        if not {*names} <= {*offered, "sft"}:
            raise ValueError(f"loss_type takes one or several of {', '.join([*offered, 'sft'])}; got {names}.")
        if len(weights) != len(names) or not all(0 <= weight < torch.inf for weight in weights):
            raise ValueError(
                f"loss_weights must be {len(names)} numbers of 0 or more, one for each entry of loss_type; got "
                f"{weights}."
            )
        weighted = list(zip(names, weights, strict=True))

        self.names, self._args, self._offered, self._smoothing = names, args, offered, label_smoothing
        self._losses = [(offered[name], weight) for name, weight in weighted if name != "sft"]
        self.needs_reference = any(loss.needs_reference for loss, _ in self._losses)
        self.sft_weight = sum(weight for name, weight in weighted if name in ("sft", "orpo"))
        self._check_values()
        self._check_combinations()

    def __call__(self, chosen: Responses, rejected: Responses, margin: Tensor | float) -> Tensor:
        """[comparisons] the weighted sum of all but sft."""
        args, total = self._args, torch.zeros_like(chosen.log_probs)
        if not all(loss.takes_margin for loss, _ in self._losses) and torch.as_tensor(margin).any():
            raise ValueError(
                f"The rows have a `margin`, but a loss in {self.names} cannot use one. Remove that column, or choose "
                "another loss_type."
            )
        others = (args.simpo_gamma, args.discopop_tau, args.f_divergence_type, args.f_alpha_divergence_coef)
        for loss, weight in self._losses:
            options = PairwiseOptions(args.beta, margin, self._smoothing if loss.takes_smoothing else 0.0, *others)
            total = total + weight * loss.function(chosen, rejected, options)
        return total

    def unused_options(self) -> list[str]:
        """A sentence on each option that is set, and that none of the losses reads."""
        args, found = self._args, []
        if self._smoothing and not any(loss.takes_smoothing for loss, _ in self._losses):
            first, second, *others = (name for name, loss in self._offered.items() if loss.takes_smoothing)
            found.append(f"label_smoothing applies only to the losses {first}, {second}, {', '.join(others)}.")
        for option, name in (("simpo_gamma", "simpo"), ("discopop_tau", "discopop")):
            if getattr(args, option) != getattr(DPOArguments, option) and name not in self.names:
                found.append(f"{option} applies only to the {name} loss.")
        has_alpha = args.f_divergence_type == "alpha_divergence"
        if args.f_alpha_divergence_coef != DPOArguments.f_alpha_divergence_coef and not has_alpha:
            found.append("f_alpha_divergence_coef applies only with f_divergence_type='alpha_divergence'.")
        return found

    def _check_values(self) -> None:
        args, smoothing = self._args, self._smoothing
        check_ranges(args, positive=("beta", "discopop_tau"), not_negative=["simpo_gamma"], shares=["ld_alpha"])
        if args.f_divergence_type not in F_DIVERGENCES:
            raise ValueError(
                f"f_divergence_type must be one of {', '.join(F_DIVERGENCES)}; got {args.f_divergence_type!r}."
            )
        if not 0 <= smoothing < 0.5:
            raise ValueError(f"label_smoothing must lie in [0.0, 0.5), so below 0.5; got {smoothing}.")
        if "exo_pair" in self.names and not smoothing:
            raise ValueError("label_smoothing must be greater than 0.0 for exo_pair. Its paper uses 1e-3.")

    def _check_combinations(self) -> None:
        args, offered = self._args, self._offered
        losses = {name: offered[name] for name in self.names if name != "sft"}
        if args.f_divergence_type != "reverse_kl" and not all(loss.takes_divergence for loss in losses.values()):
            others = ", ".join(name for name, loss in offered.items() if loss.takes_divergence)
            raise ValueError(
                f"f_divergence_type={args.f_divergence_type!r} is only supported for {others} and sft, which read "
                f"nothing but the gap between two rewards; got {self.names}."
            )
        if args.ld_alpha is not None and not all(loss.needs_reference for loss in losses.values()):
            raise ValueError(
                "ld_alpha cannot be used with simpo or orpo, which already average over a response's tokens."
            )
        sorting = next((name for name, loss in losses.items() if loss.sorts_batch), None)
        if sorting and args.use_weighting:
            raise ValueError(
                f"use_weighting cannot be used with {sorting}, which sorts the batch and so breaks up the pairs that "
                "are weighted."
            )
        if args.max_tokens_per_forward and (sorting or (args.use_weighting and self.sft_weight)):
            loss = sorting or "the sft loss under use_weighting"
            raise ValueError(
                f"max_tokens_per_forward cannot be used with {loss}, which depends on which rows share a batch. Lower "
                "the batch size instead."
            )
