"""A policy, and the reference that it is measured against."""

import json
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...checkpoints.folder import SavedFolder, is_name
from ...checkpoints.names import ARGUMENTS_NAME, FROZEN_COPY_NAME, GIVEN_REFERENCE_NAME
from ...checkpoints.tensor_files import check_complete, read_tensors, write_tensors
from ...distributed.sharding import copy_of, full_state_dict, load_state, meta_state_dict
from ...forward.actions import ActionRunner, TokenOutputs
from ...forward.hooks import in_eval_mode
from ...forward.router_loss import router_loss_coefficient
from ...introspection import is_encoder_decoder, is_peft_model, shares_weights, unwrap_head, vocabulary_size
from ...models.dropout import without_dropout
from ...models.heads.base import ModelWithHead
from ...models.heads.policy import PolicyWithValueHead
from ...models.loading import load_language_model
from ...models.policy_wrapper import PolicyWrapper
from ..validation import refuse_data_parallel
from .engines import EnginesMixin
from .fast_path import FastPathMixin
from .model_setup import ModelSetupMixin
from .unused import UnusedWeightsMixin


class ReferenceMixin(FastPathMixin, UnusedWeightsMixin, EnginesMixin, ModelSetupMixin):
    """Trains a language model without dropout, and gives the log-probabilities of its reference.

    That is a given model, or else the policy's own, or else a frozen copy. A whole model goes among the policy's
    `companions`, where every engine finds it. Checkpoints hold a copy, and neither they nor saves hold a given model.
    """

    def __init__(self, *, ref_model: Any, **arguments: Any) -> None:
        self.args, self._ref_model = arguments["args"], ref_model
        if ref_model is not None and not self._needs_reference:
            raise ValueError(f"With these arguments {type(self).__name__} uses no reference, so leave out ref_model.")
        self._has_ref_model = ref_model is not None
        self._ref_model_name = str(ref_model) if is_name(ref_model) else getattr(ref_model, "name_or_path", "")
        self._reference_runner: ActionRunner | None = None
        super().__init__(**arguments)
        refuse_data_parallel(self)
        self._place_companions(self.model)
        self.model_accepts_loss_kwargs = False
        if router_loss_coefficient(self.model, None):
            self.warning_once(f"{type(self).__name__} adds no load-balancing loss, although the config asks for one.")

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """Take a stock step without dropout, which would make the policy differ from itself."""
        with without_dropout(self.model):
            return super().training_step(model, inputs, num_items_in_batch)

    def call_model_init(self, trial: Any = None) -> Any:
        """Let go of the previous reference before the next one is built."""
        self._reference_runner = None
        return super().call_model_init(trial)

    @property
    def _needs_reference(self) -> bool:
        return True

    def _with_reference(
        self, batch: Mapping[str, Tensor], fast: bool, temperature: float = 1.0
    ) -> tuple[TokenOutputs, Tensor]:
        """The policy's `TokenOutputs` and the reference's log-probabilities [n]. Call it `within` the model."""
        policy, own = self.model.pretrained_model, self.model.reference
        # The reference goes first: its logits are then gone, and ZeRO-3 expects backward for a module's last pass.
        with own.sharing(policy) if self._reference_runner is None else nullcontext() as shared:
            reference = self._reference_log_probs(batch, fast, temperature)
        with own.replaying(policy, shared):
            return self._runner.actions(batch, fast, temperature), reference

    def _reference_log_probs(self, batch: Mapping[str, Tensor], fast: bool, temperature: float = 1.0) -> Tensor:
        """[n] for the batch's actions, without gradient. Call it `within` the model."""
        runner = self._reference_runner
        with torch.no_grad(), in_eval_mode(self.model):
            if runner is None:
                with self.model.reference.activated(self.model.pretrained_model):
                    return self._runner.actions(batch, fast, temperature).log_probs
            is_packable = self._runner.path.fast
            path = runner.path or runner.choose_path(runner.model, self.args.device, None if is_packable else "plain")
            if is_packable and not path.fast:
                self.warning_once(f"The reference computes padded batches, because {path.reason}.")
            runner.in_lockstep = self._runner.in_lockstep
            return runner.actions(batch, fast and path.fast, temperature).log_probs

    def _make_runner(self) -> ActionRunner:
        return ActionRunner(self.model)

    def _wrapped(self, model: Any) -> Any:
        model = super()._wrapped(model)
        if isinstance(model, ModelWithHead) and not isinstance(model, PolicyWithValueHead):
            raise ValueError(f"Expected a language model, with or without a value head, not a {type(model).__name__}.")
        return model if isinstance(model, PolicyWithValueHead) else PolicyWrapper(model)

    def _unused_weights(self) -> list[Any]:
        is_headed = isinstance(self.model, ModelWithHead)
        return [*self.model.head.parameters(), *self.model.companions.parameters()] if is_headed else []

    def _ready(self, model: Any) -> Any:
        source, model = model, super()._ready(model)
        if "reference" in model.companions:  # An earlier trainer's.
            del model.companions["reference"]
        self._add_companions(model, source)
        return model

    def _add_companions(self, model: Any, source: Any) -> None:
        """Complete `model`, which the user gave as `source`."""
        if self._needs_reference:
            self._add_reference(model, renew=True)

    def _place_companions(self, model: Any) -> None:
        """`Trainer` moves no part of a model that has a device map."""
        for companion in model.companions.values() if self.is_model_parallel else ():
            if getattr(companion, "hf_device_map", None) is None:
                companion.to(self.args.device)

    def _add_reference(self, model: Any, renew: bool) -> None:
        """With `renew`, the model's own reference becomes the model as it is now."""
        if renew and self._ref_model is None and self._peft_config is None:
            model.renew_reference()
        if self._ref_model is not None or model.reference.kind is None:
            self._reference_runner = ActionRunner(self._whole_reference(model))

    def _whole_reference(self, model: Any) -> Any:
        whole = copy_of(model.pretrained_model) if self._ref_model is None else self._given_reference(model)
        model.companions["reference"] = whole.requires_grad_(False).eval()
        return whole

    def _given_reference(self, model: Any) -> Any:
        given = self._ref_model
        placing = {name: value for name, value in self._loading_options.items() if name in ("device_map", "max_memory")}
        loaded = load_language_model(given, dtype=model.dtype, **placing) if is_name(given) else given
        reference = unwrap_head(loaded)
        if shares_weights(reference, model):
            raise ValueError("ref_model shares weights with the model, and would move with it. Leave it out.")
        if any(fact(reference) != fact(model) for fact in (vocabulary_size, is_encoder_decoder)):
            raise ValueError(
                "ref_model must be the same kind of language model as the policy, with the same vocabulary."
            )
        return reference

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        self._place_companions(self.model)  # `model_init` makes new ones.
        trains = any(parameter.requires_grad for parameter in self.model.pretrained_model.parameters())
        if isinstance(self.model, ModelWithHead) and is_peft_model(self.model) and not trains:
            self.warning_once("The adapter is frozen, so the policy will not change. Load it with is_trainable=True.")
        if resume_from_checkpoint is not None and self._needs_reference:
            saved = SavedFolder(resume_from_checkpoint)
            if not self._has_ref_model and (given := saved.json(GIVEN_REFERENCE_NAME)):
                name = given["name_or_path"] or "unnamed"
                raise ValueError(f"{saved} is of a run with a ref_model ({name}), and does not hold it. Pass it again.")
            if not saved.json(ARGUMENTS_NAME).get("save_only_model"):
                self._restore_reference(saved)
            elif self._ref_model is None:
                self.warning_once(f"{saved} holds only the model, so the reference is the model that the trainer got.")
        return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)

    def _checkpoint_needs(self) -> list[tuple[str, ...]]:
        # That of a run with a `ref_model` is whole too, and resuming it says what is wrong.
        is_needed = self._keeps_frozen_copy or self._keeps_adapter_reference
        return super()._checkpoint_needs() + [(FROZEN_COPY_NAME, GIVEN_REFERENCE_NAME)] * is_needed

    def _save_checkpoint_extras(self, folder: Path) -> None:
        super()._save_checkpoint_extras(folder)
        if self._has_ref_model and self.args.should_save:
            note = json.dumps({"name_or_path": self._ref_model_name})
            (folder / GIVEN_REFERENCE_NAME).write_text(note + "\n", encoding="utf-8")
        if self._keeps_frozen_copy:
            tensors = full_state_dict(self.model.companions["reference"], keep=self.args.should_save)
        elif self._keeps_adapter_reference:
            tensors = self.model.reference_state()
        else:
            return
        if self.args.should_save:
            write_tensors(folder / FROZEN_COPY_NAME, tensors)

    def _restore_reference(self, saved: SavedFolder) -> None:
        """The trainer may have been given the checkpoint's policy, and taken that for the reference."""
        if self._keeps_frozen_copy:
            reference, file = self.model.companions["reference"], saved.required(FROZEN_COPY_NAME)
            check_complete(file, tensors := read_tensors(file), meta_state_dict(reference))
            load_state(reference, tensors)
        elif self._keeps_adapter_reference:
            file = saved.required(FROZEN_COPY_NAME)
            self.model.load_reference(read_tensors(file), file)

    @property
    def _keeps_frozen_copy(self) -> bool:
        is_in_engine_files = self._has_engine and not is_peft_model(self.model)
        return self._ref_model is None and "reference" in self.model.companions and not is_in_engine_files

    @property
    def _keeps_adapter_reference(self) -> bool:
        """A model with a value head saves its own reference with itself."""
        uses_own = self._needs_reference and not self._has_ref_model and self.model.reference.kind is not None
        return uses_own and isinstance(self.model, PolicyWrapper)
