"""The values of states: from the policy's own head, or from a critic that is a model of its own."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from torch import Tensor, nn
from torch.nn.functional import pad

from ...checkpoints.folder import SavedFolder, is_name
from ...checkpoints.names import CRITIC_FOLDER, METADATA_NAME
from ...checkpoints.tensor_files import under
from ...data.batches import TokenBatch
from ...distributed.context import ParallelContext
from ...forward.readouts.base import decoder_inputs
from ...forward.readouts.language import TokenOutputs
from ...host import on_host, select, spread
from ...introspection import Model, is_checkpointing, is_peft_model
from ...models.heads.policy import PolicyWithValueHead
from ...models.heads.reward_critic import CriticModel
from ...models.loading import check_critic, load_critic
from ...models.options import Loading
from ...models.precision import leave_fp16
from ...models.saving import state_to_save
from ..arguments import BaseArguments, loading_options
from .checkpointer import CheckpointPart

GivenModel = nn.Module | str | os.PathLike[str]

_PREFIX = "companions.critic."


class Critic(CheckpointPart):
    """Gives values. A separate critic goes among the policy's auxiliary models, and a save has it in `critic/`."""

    def __init__(
        self, value_model: GivenModel | None, args: BaseArguments, parallel: ParallelContext, warn: Callable[..., None]
    ) -> None:
        self._value_model, self.args, self._parallel, self._warn = value_model, args, parallel, warn

    def trained_with(self, model: Model, source: object) -> CriticModel | SavedFolder | None:
        """The critic that the policy, which was given as `source`, has been trained with."""
        if not is_name(source):
            return critic_of(model)
        saved = Loading.parse(loading_options(self.args)).folder(source)
        return saved.subfolder(CRITIC_FOLDER) if saved.file(f"{CRITIC_FOLDER}/{METADATA_NAME}") else None

    def attach(self, model: PolicyWithValueHead, trained_with: CriticModel | SavedFolder | None, tokens: int) -> None:
        """Give the policy, whose tokenizer has that many `tokens`, its critic."""
        # A policy that was trained with a critic has an untrained head, so that critic goes on.
        if (source := trained_with if self._value_model is None else self._value_model) is not None:
            critic = load_critic(source)
            check_critic(critic, model.pretrained_model, tokens)
            critic.fast_path &= self.args.fast_path
            critic.max_tokens_per_forward = self.args.max_tokens_per_forward
            if self.args.deepspeed_plugin is None:
                leave_fp16(critic)
            model.companions["critic"] = critic
        # A random head's values can be ten times a reward, and advantages would be mostly their noise.
        (critic_of(model) or model).silence_new_head()

    def values(self, model: Model, batch: TokenBatch, policy: TokenOutputs | None) -> Tensor:
        """Like `batch.loss_mask`, the value of the state that predicts each token. The policy's head needs `policy`."""
        if (critic := critic_of(model)) is None:
            assert policy is not None and isinstance(model, PolicyWithValueHead)
            return policy.by_row(model.head(policy.hidden_states).squeeze(-1).to(batch.device))
        inputs = {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask}
        if batch.encoder_decoder:
            inputs["decoder_input_ids"] = decoder_inputs(model, batch.labels)
            inputs["decoder_attention_mask"] = pad(batch.has_target, (1, 0), value=True)
        values = critic(**inputs)  # At every token but a row's last.
        return spread(select(values, on_host(batch.has_target)[:, : values.shape[1]]), batch.loss_mask)

    def required_files(self, model: Model) -> list[tuple[str, ...]]:
        is_needed = critic_of(model) is not None and not stays_sharded(model, self.args, self._parallel)
        return [(f"{CRITIC_FOLDER}/{METADATA_NAME}",)] * is_needed

    def load(self, saved: SavedFolder | None, model: Model) -> None:
        """Its weights come with the model's, so all that is left is to follow the model's gradient checkpointing."""
        if (critic := critic_of(model)) is not None and is_checkpointing(model) and not is_checkpointing(critic):
            critic.enable_checkpointing()

    def gather(self, model: Model) -> dict[str, Tensor]:
        """The critic's weights to save, under their names in the policy's state."""
        state = {} if (critic := critic_of(model)) is None else state_to_save(critic, keep=self.args.should_save)
        return {_PREFIX + name: tensor for name, tensor in state.items()}

    def write(self, folder: Path, model: Model, state: Mapping[str, Tensor]) -> None:
        """Write the critic, out of the policy's `state`, into a save of the policy."""
        if (critic := critic_of(model)) is not None:
            (folder / CRITIC_FOLDER).mkdir()
            critic.write_files(folder / CRITIC_FOLDER, under(_PREFIX, state), only_trainable=False)

    def warn_of_another(self, folder: Path, model: Model) -> None:
        """Say so if a policy without a critic was saved beside one."""
        if critic_of(model) is None and (other := folder / CRITIC_FOLDER).is_dir():
            self._warn(
                f"{other} is left from another save, and would be loaded as this policy's critic. Move or delete it."
            )

    def restore(self, saved: SavedFolder, model: Model) -> None:
        """Take back what `write` wrote."""
        if (critic := critic_of(model)) is not None:
            critic.restore(saved.subfolder(CRITIC_FOLDER))
        elif Path(saved.name, CRITIC_FOLDER).is_dir():
            raise ValueError(f"{saved} was trained with a separate critic. Pass a value_model, as that run did.")


def critic_of(model: nn.Module) -> CriticModel | None:
    """The policy's separate critic, if it has one."""
    return dict(getattr(model, "companions", {})).get("critic")


def stays_sharded(model: Model, args: BaseArguments, parallel: ParallelContext) -> bool:
    """Whether checkpoints have the weights in the backend's own files alone."""
    return parallel.keeps_checkpoints_sharded and not is_peft_model(model) and not args.save_only_model
