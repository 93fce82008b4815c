"""The reference that a policy is measured against."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ...checkpoints.folder import SavedFolder, is_name
from ...checkpoints.names import FROZEN_COPY_NAME, GIVEN_REFERENCE_NAME, REFERENCE_SCORES_NAME, TRL_REFERENCE_NAME
from ...checkpoints.tensor_files import check_complete, read_tensors, write_tensors
from ...data.batches import TokenBatch, row_digests
from ...distributed.collectives import all_reduce_max
from ...distributed.context import ParallelContext
from ...distributed.sharding import (
    blend,
    copy_of,
    full_state_dict,
    has_shards,
    load_state,
    loading_whole,
    meta_state_dict,
)
from ...forward.modes import in_eval_mode
from ...forward.readouts.language import LogProbs, TokenOutputs
from ...forward.runner import ModelRunner
from ...host import to_device
from ...introspection import (
    Model,
    is_encoder_decoder,
    is_language_model,
    is_peft_model,
    shares_weights,
    unwrap_head,
    vocabulary_size,
)
from ...models.loading import load_frozen_model
from ...models.policy_wrapper import PolicyWrapper
from ...models.reference.hydra import Hydra
from ..arguments import BaseArguments, DPOArguments, KTOArguments, placing_options
from ..validation import check_ranges
from .checkpointer import CheckpointPart
from .critic import GivenModel
from .model_setup import Policy


class Reference(CheckpointPart):
    """Gives the log-probabilities of a given model, or else of the policy's own reference, or else of a frozen copy.

    A whole model goes among the policy's auxiliary models, where every distributed backend finds it. Checkpoints hold
    a copy. Saves never hold a given model, and checkpoints only if `synced` moves it.
    """

    def __init__(
        self, given: GivenModel | None, args: BaseArguments, parallel: ParallelContext, warn: Callable[[str], None]
    ) -> None:
        self._given, self.args, self._parallel, self._warn = given, args, parallel, warn
        self.is_given = given is not None
        self._given_name = str(given) if is_name(given) else getattr(given, "name_or_path", "")
        self._runner: ModelRunner | None = None
        self._is_synced = False

    def attach(self, policy: Policy, renew: bool) -> None:
        """Give the policy its reference. With `renew`, its own becomes the policy as it is now."""
        self._policy = policy
        if renew and not self.is_given:
            policy.renew_reference()
        if self.is_given or policy.reference.kind is None:
            self._runner = ModelRunner(self._whole_model(policy), LogProbs())

    @property
    def whole_model(self) -> Model | None:
        """The reference if it is a model of its own, and not a part of the policy."""
        model = None if self._runner is None else self._runner.model
        return None if model is self._policy.pretrained_model else model

    def synced(self, interval: int, share: float) -> "ReferenceSync":
        """The callback for `sync_ref_model`. Raises unless the reference has a weight for each of the policy's."""
        if is_peft_model(self._policy):
            raise ValueError("sync_ref_model does not work with an adapter, since it updates a full copy of the model.")
        if self._runner is not None:
            models = (self._runner.model, self._policy.pretrained_model)
            own, others = ([each.shape for each in meta_state_dict(model).values()] for model in models)
            if own != others:
                raise ValueError(
                    "sync_ref_model mixes the model's weights into ref_model, so ref_model must have the model's "
                    "architecture."
                )
        self._is_synced = True
        return ReferenceSync(interval, partial(self._blend, share))

    def release(self) -> None:
        """Let go of the models, before the next ones are built."""
        self._runner = None
        vars(self).pop("_policy", None)

    def logprobs(self, policy: ModelRunner, batch: TokenBatch, temperature: float = 1.0) -> Tensor:
        """Like `batch.loss_mask`, without gradient. Call it inside the `redirect` of the policy's runner."""
        model, runner, readout = cast(Policy, policy.model), self._runner, LogProbs(temperature)
        with torch.no_grad(), in_eval_mode(model):
            if runner is None:
                with model.reference.activated(model.pretrained_model):
                    return policy.forward(batch, readout).logprobs
            runner.follow(policy, self.args.device, "reference")
            return runner.forward(batch, readout).logprobs

    def with_policy(self, policy: ModelRunner, batch: TokenBatch, readout: LogProbs) -> tuple[TokenOutputs, Tensor]:
        """The policy's outputs and the reference's `logprobs`, computing a trunk that they share once."""
        model = cast(Policy, policy.model)
        # The reference goes first: its logits are then gone, and ZeRO-3 expects backward for a module's last pass.
        shares = self._runner is None and policy.max_tokens is None  # A trunk is kept for one pass only.
        with model.reference.sharing(model.pretrained_model) if shares else nullcontext() as shared:
            reference = self.logprobs(policy, batch, readout.temperature)
        with model.reference.replaying(model.pretrained_model, shared):
            return policy.forward(batch, readout), reference

    def cached(self, batch: TokenBatch, model: Model) -> Tensor | None:
        """[rows] `batch.summed` of `logprobs` if they are known without a pass, or else None."""
        return None

    def required_files(self, model: Model) -> list[tuple[str, ...]]:
        # That of a run with a `ref_model` is complete too, and resuming it says what is wrong.
        is_needed = self._frozen_copy(model) is not None or self._adapter_holder(model) is not None
        return [(FROZEN_COPY_NAME, GIVEN_REFERENCE_NAME)] * is_needed

    def save(self, folder: Path, model: Model) -> None:
        if self.is_given and self.args.should_save:
            note = json.dumps({"name_or_path": self._given_name})
            (folder / GIVEN_REFERENCE_NAME).write_text(note + "\n", encoding="utf-8")
        if (copy := self._frozen_copy(model)) is not None:
            tensors = full_state_dict(copy, keep=self.args.should_save)
        elif (holder := self._adapter_holder(model)) is not None:
            tensors = holder.reference_state()
        else:
            return
        if self.args.should_save:
            write_tensors(folder / FROZEN_COPY_NAME, tensors)

    def load(self, saved: SavedFolder | None, model: Model) -> None:
        if saved is None:
            return
        if not self.is_given and (given := saved.json(GIVEN_REFERENCE_NAME)):
            name = given["name_or_path"] or "unnamed"
            raise ValueError(
                f"{saved} is from a run with a ref_model ({name}), which checkpoints do not store. Pass it again to "
                "resume."
            )
        if saved.has_parts:
            self._restore(saved, model)
        elif (holder := self._adapter_holder(model)) is not None and (file := saved.file(TRL_REFERENCE_NAME)):
            holder.load_reference(read_tensors(file), file)
        elif not self.is_given:
            self._warn(
                f"{saved} was saved {_without_parts(saved)} and has no reference, so the model that was passed to "
                "this trainer is the reference."
            )

    def _blend(self, share: float) -> None:
        policy = self._policy
        if isinstance(policy.reference, Hydra) and "reference" not in policy.companions:
            for name, frozen in zip(policy.reference.names, policy.reference.copies, strict=True):
                blend(frozen, policy.pretrained_model.get_submodule(name), share)
        else:
            blend(policy.companions["reference"], policy.pretrained_model, share)

    def _restore(self, saved: SavedFolder, model: Model) -> None:
        """The trainer may have been given the checkpoint's policy, and taken that for the reference."""
        if (copy := self._frozen_copy(model)) is not None:
            file = saved.required(FROZEN_COPY_NAME)
            check_complete(file, tensors := read_tensors(file), meta_state_dict(copy))
            load_state(copy, tensors)
        elif (holder := self._adapter_holder(model)) is not None:
            file = saved.required(FROZEN_COPY_NAME)
            holder.load_reference(read_tensors(file), file)

    def _whole_model(self, policy: Policy) -> Model:
        whole = copy_of(policy.pretrained_model) if self._given is None else self._load_given(self._given, policy)
        policy.companions["reference"] = whole.requires_grad_(False).eval()
        return whole

    def _load_given(self, given: GivenModel, policy: Policy) -> Model:
        if not isinstance(given, nn.Module):
            given = load_frozen_model(given, "ref_model", dtype=policy.dtype, **placing_options(self.args))
        reference = unwrap_head(given)
        if shares_weights(reference, policy):
            raise ValueError(
                "ref_model shares weights with the model, so it would change during training. Leave it out, and the "
                "trainer makes its own reference."
            )
        if any(fact(reference) != fact(policy) for fact in (is_language_model, vocabulary_size, is_encoder_decoder)):
            raise ValueError(
                "ref_model must be the same kind of language model as the policy, with the same vocabulary."
            )
        return reference

    def _frozen_copy(self, model: Model) -> nn.Module | None:
        """The copy that checkpoints hold, unless it is in the backend's files."""
        is_in_backend_files = self._parallel.backend and not is_peft_model(model)
        is_passed_again = self.is_given and not self._is_synced
        return None if is_passed_again or is_in_backend_files else dict(cast(Policy, model).companions).get("reference")

    def _adapter_holder(self, model: Model) -> PolicyWrapper | None:
        """The policy, if checkpoints hold its reference adapter. A model with a value head saves its own itself."""
        return model if isinstance(model, PolicyWrapper) and not self.is_given and model.reference.kind else None


@dataclass
class ReferenceSync(TrainerCallback):
    """Every `interval` steps, moves the reference a part of the way to the policy (arXiv 2404.09656)."""

    interval: int
    move: Callable[[], None]

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        if state.global_step % self.interval == 0:
            self.move()


class PrecomputedReference(Reference):
    """Keeps each response's log-probability under the reference, by its tokens. Checkpoints hold the numbers.

    No copy is made: until its first update the policy is that copy. A given model stays outside the distributed
    backend, which could not let go of it.

    Attributes:
        stays: Whether a given model is kept after all, to score rows that come later.
    """

    stays = False

    def attach(self, policy: Policy, renew: bool) -> None:
        self._known: dict[int, float] = {}
        self._is_gone = False
        super().attach(policy, renew)

    def logprobs(self, policy: ModelRunner, batch: TokenBatch, temperature: float = 1.0) -> Tensor:
        with self._given_model_on_device():
            return super().logprobs(policy, batch, temperature)

    def cached(self, batch: TokenBatch, model: Model) -> Tensor | None:
        found = [self._known.get(digest) for digest in row_digests(batch)]
        # A sharded reference runs in every process or in none.
        if not (all_reduce_max(None in found, self.args.device) if has_shards(model) else None in found):
            return to_device(torch.tensor(found), batch.device)
        if self._is_gone:
            raise ValueError(
                "precompute_ref_log_probs has freed the reference model, so it cannot score rows that were neither "
                "in train_dataset nor in eval_dataset when training began. Add them there, or create a new trainer "
                "with this model and a ref_model."
            )
        return None

    def precompute(self, policy: ModelRunner, datasets: Iterable[Iterable[TokenBatch]], keep_given: bool) -> None:
        """Run the batches whose numbers are not known yet, and then let go of a whole model."""

        def summed(batch: TokenBatch) -> dict[str, Tensor]:
            return {"sums": batch.summed(self.logprobs(policy, batch))}

        for batches in datasets:
            found: dict[int, float] = {}
            with self._given_model_on_device(), torch.no_grad(), torch.random.fork_rng(devices=[]):
                for batch in batches:
                    if self.cached(batch, policy.model) is None:
                        sums = policy.redirect(partial(summed, batch))["sums"].tolist()
                        found |= zip(row_digests(batch), sums, strict=True)
            self._known.update(gather_object(list(found.items())))
        if self._runner is not None and not (self.is_given and self.stays):
            self._runner, self._is_gone, self._given = None, True, self._given if keep_given else None

    def required_files(self, model: Model) -> list[tuple[str, ...]]:
        return [*super().required_files(model), (REFERENCE_SCORES_NAME,)]

    def save(self, folder: Path, model: Model) -> None:
        super().save(folder, model)
        if self.args.should_save:
            tensors = {"digests": torch.tensor([*self._known]), "log_probs": torch.tensor([*self._known.values()])}
            write_tensors(folder / REFERENCE_SCORES_NAME, tensors)

    def load(self, saved: SavedFolder | None, model: Model) -> None:
        if saved is not None and self._runner is not None and not self.is_given:
            if not (self._known or saved.has_parts):
                raise ValueError(
                    f"{saved} was saved {_without_parts(saved)}, so it lacks the precomputed reference "
                    "log-probabilities. Pass the original model as ref_model to resume."
                )
            self._is_gone = True  # It was the policy, which has been trained since.
        super().load(saved, model)

    def _restore(self, saved: SavedFolder, model: Model) -> None:
        super()._restore(saved, model)
        tensors = read_tensors(saved.required(REFERENCE_SCORES_NAME))
        self._known = dict(zip(tensors["digests"].tolist(), tensors["log_probs"].tolist(), strict=True))

    def _whole_model(self, policy: Policy) -> Model:
        if self._given is None:
            return policy.pretrained_model
        with loading_whole():
            given = self._load_given(self._given, policy).eval()
        if has_shards(given):
            raise ValueError(
                "With precompute_ref_log_probs, ref_model cannot be sharded. Pass its name instead of the loaded model."
            )
        return given

    @contextmanager
    def _given_model_on_device(self) -> Iterator[None]:
        """It comes from the CPU and goes back, since the script may still hold it."""
        given = self._runner.model if self._runner is not None and self.is_given else None
        if given is None or given.device.type != "cpu" or self.args.device.type == "cpu":
            yield
            return
        try:
            given.to(self.args.device)
            yield
        finally:
            given.cpu()


def _without_parts(saved: SavedFolder) -> str:
    return "by another library" if saved.is_foreign else "with save_only_model"


def choose_reference(args: DPOArguments | KTOArguments, has_adapter: bool, usual: type[Reference]) -> type[Reference]:
    """The class of reference that `args` ask for. Raises if their options for it do not go together."""
    check_ranges(args, positive=["ref_model_sync_steps"], shares=["ref_model_mixup_alpha"])
    if args.sync_ref_model and (args.precompute_ref_log_probs or has_adapter):
        raise ValueError(
            "sync_ref_model does not work with an adapter or with precompute_ref_log_probs, since it updates a full "
            "copy of the model."
        )
    return PrecomputedReference if args.precompute_ref_log_probs else usual
