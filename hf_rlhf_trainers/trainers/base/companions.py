"""Models that run beside the policy: a critic, and a reference that is a whole model."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ...checkpoints.folder import SavedFolder
from ...checkpoints.names import CRITIC_FOLDER, FROZEN_COPY_NAME
from ...checkpoints.tensor_files import check_complete, read_tensors, under, write_tensors
from ...distributed.sharding import copy_of, load_state, outline
from ...models.action_runner import ActionRunner, Actions
from ...models.anatomy import check_has_decoder, is_checkpointing, is_encoder_decoder, vocabulary_size, without_head
from ...models.loading import load_critic, load_language_model
from ...models.precision import leave_fp16
from ...models.runner import Runner
from ...models.saving import state_to_save
from .engines import EnginesMixin
from .fast_path import FastPathMixin


class CompanionsMixin(FastPathMixin, EnginesMixin):
    """Puts them among the policy's `companions`, where every engine finds them, and saves and restores them.

    A save has the critic in `critic/`. A frozen copy of the policy is in checkpoints only, and a given one in none.
    """

    def __init__(self, *, ref_model: Any = None, value_model: Any = None, **arguments: Any) -> None:
        if arguments["optimizers"][0] is not None and isinstance(value_model, str | os.PathLike):
            raise ValueError(
                "The optimizer cannot hold a value_model that is still to be loaded. Pass the CriticModel."
            )
        if arguments["model_init"] is not None and isinstance(value_model, nn.Module):
            raise ValueError(
                "With model_init every run starts afresh, so pass the value_model's name and not a live one."
            )
        self._ref_model, self._value_model = ref_model, value_model
        self._reference_runner: ActionRunner | None = None
        super().__init__(**arguments)

    @property
    def _critic(self) -> Any:
        return self.model.companions._modules.get("critic")

    def _ready(self, model: Any) -> Any:
        saved_critic = Path(model, CRITIC_FOLDER) if isinstance(model, str | os.PathLike) else None
        model = super()._ready(model)
        # A policy that was trained with a critic has an untrained head, so that critic goes on.
        own_critic = saved_critic if saved_critic and saved_critic.is_dir() else model.companions._modules.get("critic")
        value_model = own_critic if self._value_model is None else self._value_model
        model.companions.clear()
        if self._ref_model is not None or model.reference.kind is None:
            model.companions["reference"] = self._whole_reference(model).requires_grad_(False).eval()
        if value_model is not None:
            critic = model.companions["critic"] = load_critic(value_model)
            if is_encoder_decoder(critic) != is_encoder_decoder(model) or vocabulary_size(critic) < len(
                self._tokenizer or ()
            ):
                raise ValueError(
                    "The value_model reads the policy's tokens, so it needs its tokenizer and its kind of model."
                )
            check_has_decoder(critic.config)
            critic.fast_path &= self.args.fast_path
            if self.args.deepspeed_plugin is None:
                leave_fp16(critic)
            if not {*map(id, critic.parameters())}.isdisjoint(map(id, model.pretrained_model.parameters())):
                raise ValueError(
                    "The value_model shares weights with the model. Leave it out, to use the model's own head."
                )
        self._finish_setup(model)
        return model

    def _finish_setup(self, model: Any) -> None:
        """What a trainer does to a model once that has its companions."""

    def _whole_reference(self, model: Any) -> Any:
        if self._ref_model is None:
            return copy_of(model.pretrained_model)
        is_name = isinstance(self._ref_model, str | os.PathLike)
        reference = without_head(
            load_language_model(self._ref_model, dtype=model.dtype) if is_name else self._ref_model
        )
        if not {*map(id, reference.parameters())}.isdisjoint(map(id, model.parameters())):
            raise ValueError("ref_model shares weights with the model, and would move with it. Leave it out.")
        if vocabulary_size(reference) != vocabulary_size(model) or is_encoder_decoder(reference) != is_encoder_decoder(
            model
        ):
            raise ValueError(
                "ref_model must be the same kind of language model as the policy, with the same vocabulary."
            )
        return reference

    def _make_runner(self) -> Runner:
        whole = self.model.companions._modules.get("reference")
        self._reference_runner = None if whole is None else ActionRunner(whole)
        return ActionRunner(self.model)

    def _with_reference(
        self, batch: dict[str, Tensor], fast: bool, temperature: float, sampled: Actions
    ) -> tuple[Actions, Tensor]:
        """The policy's `Actions` and the reference's log-probabilities [n]. Call it `within` the model."""
        policy, runner, actions, shared = self.model.pretrained_model, self._reference_runner, sampled, None
        # In fewer bits generation rounds otherwise than training does, and the first ratio would not be 1.
        if self._runner.is_half_precision or self.args.tf32:
            with self.model.reference.sharing(policy) if runner is None else nullcontext() as shared:
                actions = self._runner.actions(batch, fast, temperature)
        if runner is None:
            with self.model.reference.standing_in(policy, shared):
                return actions, self._runner.actions(batch, fast, temperature).log_probs
        if runner.path is None:
            runner.choose_path(runner.model, self.args.device, None if fast else "the policy takes the plain path")
            runner.in_lockstep = self._runner.in_lockstep
        assert runner.path is not None
        return actions, runner.actions(batch, runner.path.fast, temperature).log_probs

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        if self._critic is not None and is_checkpointing(self.model) and not is_checkpointing(self._critic):
            self._critic.enable_checkpointing()
        return super()._prepare_for_training(*args, **kwargs)

    def _whole_state(self) -> dict[str, Any]:
        critic = {} if self._critic is None else state_to_save(self._critic, keep=self.args.should_save)
        return super()._whole_state() | {f"companions.critic.{name}": tensor for name, tensor in critic.items()}

    def _write(self, folder: Path, state_dict: dict[str, Any] | None) -> None:
        state = self.model.state_dict() if state_dict is None else state_dict
        super()._write(folder, state)
        if state and self._critic is not None:
            (folder / CRITIC_FOLDER).mkdir()
            self._critic.write_files(folder / CRITIC_FOLDER, under("companions.critic.", state), only_trainable=False)
        # An engine's own files have it already.
        if (
            self._staging is not None
            and self._has_frozen_copy
            and not self.args.save_only_model
            and not self._has_engine
        ):
            write_tensors(folder / FROZEN_COPY_NAME, under("companions.reference.", state))

    def _restore(self, folder: str) -> bool:
        if is_ours := super()._restore(folder):
            self._restore_companions(SavedFolder(folder))
        return is_ours

    def _restore_companions(self, saved: SavedFolder) -> None:
        if self._critic is not None:
            self._critic.restore(saved.subfolder(CRITIC_FOLDER))
        elif Path(saved.name, CRITIC_FOLDER).is_dir():
            raise ValueError(f"{saved} was trained with a critic of its own. Pass a value_model.")
        if self._has_frozen_copy and not self._has_engine and not self.args.save_only_model:
            reference, file = self.model.companions["reference"], saved.required(FROZEN_COPY_NAME)
            check_complete(file, tensors := read_tensors(file), outline(reference))
            load_state(reference, tensors)

    @property
    def _has_frozen_copy(self) -> bool:
        return self._ref_model is None and "reference" in self.model.companions
