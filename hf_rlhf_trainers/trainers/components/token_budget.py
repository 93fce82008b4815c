"""`max_tokens_per_forward` in training: a step's examples as forward passes, shared out among the processes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from ...data.batches import TOKEN_INPUTS
from ...distributed.context import ParallelContext
from ...forward.hooks import overriding
from ...forward.router_loss import router_loss_coefficient
from ...forward.runner import ModelRunner
from ...forward.splitting import pass_planner, token_rows
from ...introspection import forward_parameters, is_encoder_decoder
from ...packing.budget import Unit
from ..arguments import own_value

EXAMPLES = "step_examples"
"""The key under which a training batch carries what it was made of."""
PASSES = "step_passes"
"""The key under which it carries the batches to run in its place."""

Inputs = dict[str, Any]
Collate = Callable[[list[Any]], Inputs]


@dataclass
class Carried:
    """A list in a batch, which nothing that pins or moves tensors looks into."""

    items: list[Any]


@dataclass
class ExampleCarrier:
    """Puts a batch's examples into it, so that they can be collated again in other groups."""

    collator: Collate

    def __call__(self, features: list[Any]) -> Inputs:
        return {**self.collator(_copies(features)), EXAMPLES: Carried(features)}


@dataclass(frozen=True)
class TokenBudget:
    """Regroups the examples of a step, from all its batches and all processes. The sum of their losses is the same."""

    max_tokens: int
    parallel: ParallelContext

    def check(self, overridden: Sequence[str]) -> None:
        """Raise if the run's settings, or the methods that a script has `overridden`, would change that sum."""
        args, accelerator, is_shared = self.parallel.args, self.parallel.accelerator, self.parallel.args.world_size > 1
        conflicts = {
            **{f"a subclass that overrides {name}, which would not see whole batches": True for name in overridden},
            "DataParallel; use `accelerate launch`": args.n_gpu > 1,
            "a parallelism_config that splits the model or rows": self.parallel.splits_model_or_rows,
            "average_tokens_across_devices=False": is_shared and not args.average_tokens_across_devices,
            "even_batches=False": is_shared and not accelerator.even_batches,
        }
        if conflict := next((name for name, applies in conflicts.items() if applies), None):
            raise ValueError(f"max_tokens_per_forward does not work with {conflict}.")

    def passes(
        self, carried: list[Carried], collate: Collate, runner: ModelRunner, share_prefixes: bool
    ) -> list[Inputs]:
        """This process's batches, given the examples that its own `carried`. All call it, and get equally many."""
        model, ring, args = runner.model, self.parallel.ring_size, self.parallel.args
        if router_loss_coefficient(model, own_value(args, "router_aux_loss_coef")):
            runner.warn(
                "With max_tokens_per_forward, the experts' load-balancing loss is computed for each forward pass, "
                "not for the whole batch."
            )
        alone = [(example, collate(_copies([example]))) for each in carried for example in each.items]
        if any("input_ids" not in batch for _, batch in alone):
            raise ValueError("max_tokens_per_forward needs input_ids to count tokens, and a batch has none.")
        others = forward_parameters(model) - {*TOKEN_INPUTS}  # With those a batch runs padded.
        own = [
            _Example(each, token_rows(batch, is_encoder_decoder(model)), others.isdisjoint(batch))
            for each, batch in alone
        ]
        ranks: list[list[_Example]] = gather_object([own])[::ring]
        examples = [example for rank in ranks for example in rank]

        is_packed = runner.tested_path.fast and all(each.is_plain for each in examples)
        planner = pass_planner([each.rows for each in examples], is_packed, share_prefixes)
        plan = planner.for_ranks(len(ranks), self.max_tokens)[args.process_index // ring]
        return [collate(_copies([examples[index].given for index in sorted(indices)])) for indices in plan]

    def accumulate(self, model: nn.Module, passes: list[Inputs], step: Callable[[Inputs], Tensor]) -> Tensor:
        """The summed loss of a `step` on each pass. Only the last may make DDP average, or DeepSpeed update."""
        accelerator = self.parallel.accelerator
        # Under FSDP `no_sync` would keep the gradients whole.
        waiting = accelerator.no_sync(model) if passes[1:] and self.parallel.backend is None else nullcontext()
        with overriding(accelerator.gradient_state, sync_gradients=False), waiting:
            losses = list(map(step, passes[:-1]))
        return sum([*losses, *map(step, passes[-1:])], torch.zeros((), device=accelerator.device))


def with_passes(batches: list[Inputs], passes: list[Inputs]) -> list[Inputs]:
    """The loop counts batches, so they all stay, and the last one runs the whole step's `passes`."""
    return [{**batch, PASSES: Carried(passes if batch is batches[-1] else [])} for batch in batches]


class _Example(NamedTuple):
    given: object
    rows: Unit
    is_plain: bool


def _copies(examples: list[Any]) -> list[Any]:
    return [dict(each) if isinstance(each, Mapping) else each for each in examples]  # A collator may pop columns.
