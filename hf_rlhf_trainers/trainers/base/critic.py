"""A critic that is a model of its own."""

from pathlib import Path
from typing import Any

from torch import nn

from ...checkpoints.folder import SavedFolder, is_name
from ...checkpoints.names import CRITIC_FOLDER, METADATA_NAME
from ...checkpoints.tensor_files import under
from ...introspection import check_has_decoder, is_checkpointing, is_encoder_decoder, shares_weights, vocabulary_size
from ...models.loading import VALUE_HEAD_CLASSES, load_critic
from ...models.options import Loading
from ...models.precision import leave_fp16
from ...models.saving import state_to_save
from .reference import ReferenceMixin


class CriticMixin(ReferenceMixin):
    """Gives the policy a value head, and puts any critic among its `companions`. A save has that in `critic/`."""

    _head_classes = VALUE_HEAD_CLASSES

    def __init__(self, *, value_model: Any, **arguments: Any) -> None:
        if arguments["model_init"] is not None and isinstance(value_model, nn.Module):
            raise ValueError(
                "With model_init every run starts afresh, so pass the value_model's name and not a live one."
            )
        self._value_model = value_model
        super().__init__(**arguments)

    @property
    def _critic(self) -> Any:
        return self.model.companions._modules.get("critic")

    def _add_companions(self, model: Any, source: Any) -> None:
        # A policy that was trained with a critic has an untrained head, so that critic goes on.
        own_critic = model.companions._modules.get("critic")
        if is_name(source):
            saved = Loading.parse(self._loading_options).folder(source)
            own_critic = saved.subfolder(CRITIC_FOLDER) if saved.file(f"{CRITIC_FOLDER}/{METADATA_NAME}") else None
        # Without trained values the model is new to PPO, and may have been fine-tuned since it got its reference.
        self._add_reference(model, renew=own_critic is None and model.head_is_new)
        if (value_model := own_critic if self._value_model is None else self._value_model) is not None:
            model.companions["critic"] = self._fitting_critic(load_critic(value_model), model)
        # A random head's values can be ten times a reward, and advantages would be mostly their noise.
        model.companions._modules.get("critic", model).silence_new_head()

    def _fitting_critic(self, critic: Any, model: Any) -> Any:
        lacks_tokens = vocabulary_size(critic) < len(self._tokenizer or ())
        if lacks_tokens or is_encoder_decoder(critic) != is_encoder_decoder(model):
            raise ValueError(
                "The value_model reads the policy's tokens, so it needs its tokenizer and its kind of model."
            )
        if shares_weights(critic, model.pretrained_model):
            raise ValueError(
                "The value_model shares weights with the model. Leave it out, to use the model's own head."
            )
        check_has_decoder(critic.config)
        critic.fast_path &= self.args.fast_path
        if self.args.deepspeed_plugin is None:
            leave_fp16(critic)
        return critic

    def _unused_weights(self) -> list[Any]:
        return [] if self._critic is None else [*self.model.head.parameters(), *self._critic.weights_beside_head()]

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        if self._critic is not None and is_checkpointing(self.model) and not is_checkpointing(self._critic):
            self._critic.enable_checkpointing()
        return super()._prepare_for_training(*args, **kwargs)

    def _checkpoint_needs(self) -> list[tuple[str, ...]]:
        is_needed = self._critic is not None and not self._checkpoints_stay_sharded
        return super()._checkpoint_needs() + [(f"{CRITIC_FOLDER}/{METADATA_NAME}",)] * is_needed

    def _whole_state(self) -> dict[str, Any]:
        critic = {} if self._critic is None else state_to_save(self._critic, keep=self.args.should_save)
        return super()._whole_state() | {f"companions.critic.{name}": tensor for name, tensor in critic.items()}

    def _write(self, folder: Path, state_dict: dict[str, Any] | None) -> None:
        state = self.model.state_dict() if state_dict is None else state_dict
        super()._write(folder, state)
        if state and self._critic is not None:
            (folder / CRITIC_FOLDER).mkdir()
            self._critic.write_files(folder / CRITIC_FOLDER, under("companions.critic.", state), only_trainable=False)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        super()._save(output_dir, state_dict)
        if self._critic is None and (other := Path(output_dir or self.args.output_dir, CRITIC_FOLDER)).is_dir():
            self.warning_once(
                f"{other} is from another save, and would be loaded as this policy's critic. Move it away."
            )

    def _restore(self, folder: str) -> bool:
        is_ours = super()._restore(folder)
        if is_ours and self._critic is not None:
            self._critic.restore(SavedFolder(folder).subfolder(CRITIC_FOLDER))
        elif is_ours and Path(folder, CRITIC_FOLDER).is_dir():
            raise ValueError(f"{folder} was trained with a critic of its own. Pass a value_model.")
        return is_ours
