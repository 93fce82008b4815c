"""What reward models, critics and policies with a value head share: a head that is saved and restored."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ...checkpoints.folder import SavedFolder
from ...checkpoints.formats import StoredHead, find_head, no_head_error
from ...checkpoints.metadata import HeadSettings
from ...checkpoints.names import HEAD_NAME
from ...checkpoints.tensor_files import under, write_tensors
from ...distributed.sharding import agree_on_new_weights, full_tensor, load_state
from ...wrapper import InnerModel
from ..base import BACKBONE_PREFIX, SavableWrapper
from ..options import Tuning
from ..saving import describe, write_model
from .value import load_layers

BUILDING_OPTIONS = ("dtype", "attn_implementation", "trust_remote_code")


class ModelWithHead(SavableWrapper):
    """A transformers model or `PeftModel`, and a head that stays outside any adapter and always trains.

    But for ILQL's, `forward` takes `values_only=True`, and then returns just `{"value": [rows, width]}`: the head's
    own output for the batch exactly as given. That is how a `ModelRunner` gets through DDP and the like.

    Attributes:
        pretrained_model: The model under the head.
        head_name: The attribute that holds the head.
        gives_rewards: Whether `RewardTrainer` has had the model.
    """

    def __init__(self, pretrained_model: InnerModel, head: nn.Module, head_name: str) -> None:
        super().__init__(pretrained_model)
        if not head_name.isidentifier() or hasattr(type(self), head_name) or head_name in ("config", *self._modules):
            raise ValueError(
                f"A head cannot be called {head_name!r}. value_head_prefix must be an identifier that the model does "
                "not use yet."
            )
        self.head_name = head_name
        self.gives_rewards = False
        self._drawn_weight: Tensor | None = None
        last_device = list(self.transformers_model.parameters())[-1].device
        self._modules[head_name] = head if last_device.type == "meta" else head.to(last_device)
        agree_on_new_weights(self)
        self.train(pretrained_model.training)

    @property
    def head(self) -> nn.Module:
        """The head, whatever it is called."""
        return cast(nn.Module, self._modules[self.head_name])

    @property
    def head_layers(self) -> nn.Module:
        """The part of the head that has weights."""
        return self.head

    def check_gives_values(self) -> None:
        """Raise unless the head gives one value for each token, as a reward or a critic needs."""

    def weights_beside_head(self) -> list[nn.Parameter]:
        """The weights that read the last hidden state as the head does, and so have no effect on it."""
        model = self.transformers_model
        readers = [each for each in (model.get_output_embeddings(), getattr(model, "pooler", None)) if each is not None]
        tied = {id(weight) for weight in model.get_input_embeddings().parameters()}
        return [weight for reader in readers for weight in reader.parameters() if id(weight) not in tied]

    @property
    def head_is_new(self) -> bool:
        """Whether the head is still as it was drawn. If it is sharded, every process must ask."""
        first, drawn = full_tensor(next(self.head.parameters())), self._drawn_weight
        return drawn is not None and torch.equal(drawn.to(first), first)

    def silence_new_head(self) -> None:
        """Have a new head give 0 for every state. A trained one stays as it is."""
        if self.head_is_new:
            last = [layer for layer in self.head.modules() if isinstance(layer, nn.Linear)][-1]
            load_state(last, {"weight": torch.zeros(1, last.in_features)})
            self._mark_head_as_new()

    def write_files(
        self, folder: Path, state_dict: Mapping[str, Tensor] | None, only_trainable: bool, **options: Any
    ) -> None:
        state = self.state_dict() if state_dict is None else state_dict
        head = under(f"{self.head_name}.", state)
        write_tensors(folder / HEAD_NAME, {f"{self.head_name}.{name}": tensor.float() for name, tensor in head.items()})
        weight, drawn = next(iter(head.values())), self._drawn_weight
        is_new = drawn is not None and torch.equal(drawn.to(weight), weight)
        settings = HeadSettings(self._public_name(), self.head_name, is_new=is_new, gives_rewards=self.gives_rewards)
        settings = replace(settings, **self._write_other_parts(folder, state, only_trainable))
        metadata = replace(describe(self, self.max_length), head=settings)
        backbone, score = under(BACKBONE_PREFIX, state), self._stock_score(head)
        write_model(self.pretrained_model, backbone, folder, metadata, only_trainable, score, **options)

    def restore(self, saved: SavedFolder) -> None:
        load_layers(self.head_layers, self._stored_head(saved))
        super().restore(saved)
        self.take_settings(saved)

    def take_settings(self, saved: SavedFolder) -> None:
        """Take over what was saved about the head, whose weights come from the same save."""
        settings, self.max_length, self._drawn_weight = saved.metadata.head, saved.metadata.max_length, None
        if settings is not None:
            self.gives_rewards |= settings.gives_rewards
            if settings.is_new:
                self._mark_head_as_new()

    def _stored_head(self, saved: SavedFolder) -> StoredHead:
        if (stored := find_head(saved, self.head_name)) is None:
            raise no_head_error(saved)
        return stored

    def _write_other_parts(self, folder: Path, state: Mapping[str, Tensor], only_trainable: bool) -> dict[str, Any]:
        """Write what a subclass has besides its head, and return the `HeadSettings` fields that describe it."""
        return {}

    def _stock_score(self, head: Mapping[str, Tensor]) -> Tensor | None:
        """The weight with which the stock classifier would be this model, or None."""
        return None

    def _mark_head_as_new(self) -> None:
        self._drawn_weight = full_tensor(next(self.head.parameters()))

    def _tune(self, tuning: Tuning) -> None:
        if tuning.gradient_checkpointing:  # First, since that is when peft refuses what cannot work with it.
            self.enable_checkpointing()
        if tuning.adapter is not None:
            self.add_peft_adapter(tuning.adapter)

    @classmethod
    def _public_name(cls) -> str:
        """FSDP and scripts subclass a model."""
        return next(base.__name__ for base in cls.__mro__ if base.__module__.startswith(__package__))


def refuse_loading_options(source: object, options: Mapping[str, object]) -> None:
    """Raise if keywords were given that apply only while weights are read."""
    allowed = BUILDING_OPTIONS if isinstance(source, PreTrainedConfig) else ()
    if given := sorted(name for name, value in options.items() if value not in (None, False) and name not in allowed):
        raise ValueError(f"{', '.join(given)} can be applied only to a model that is loaded by name.")
