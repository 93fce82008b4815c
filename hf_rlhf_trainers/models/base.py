"""A wrapper that takes an adapter, and whose saves are standard ones."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import PushToHubMixin

from ..checkpoints.atomic import replacing
from ..checkpoints.folder import SavedFolder
from ..checkpoints.tensor_files import under
from ..checkpoints.trainable import check_base
from ..distributed.sharding import has_shards
from ..introspection import is_peft_model, unwrap_peft
from ..wrapper import InnerModel, ModelWrapper
from .options import AdapterConfig
from .peft.setup import add_adapter, check_checkpointing, language_task
from .precision import check_finite
from .quantization import keep_dequantized, prepare_quantized
from .saving import describe, restore_model, state_to_save, write_model

BACKBONE_PREFIX = "pretrained_model."


class SavableWrapper(ModelWrapper, PushToHubMixin):
    """Saves and restores `pretrained_model` as if there were no wrapper.

    Attributes:
        pretrained_model: A transformers model or a `PeftModel`.
        max_length: The length that rows were cut to in training, if that is known.
    """

    def __init__(self, pretrained_model: InnerModel) -> None:
        if not isinstance(unwrap_peft(pretrained_model), PreTrainedModel) or isinstance(pretrained_model, ModelWrapper):
            raise TypeError(f"Expected a transformers model or a PeftModel, not {type(pretrained_model).__name__}.")
        super().__init__(pretrained_model)
        self.max_length: int | None = None
        prepare_quantized(self.transformers_model)
        keep_dequantized(self.transformers_model)

    def add_peft_adapter(
        self, peft_config: AdapterConfig, new_token_ids: Sequence[int] = (), adapts_towers: bool = False
    ) -> None:
        """Freeze `pretrained_model` under a new adapter, which also learns the embeddings of `new_token_ids`."""
        task_type = language_task(self.pretrained_model)
        self.pretrained_model = add_adapter(self.pretrained_model, peft_config, task_type, new_token_ids, adapts_towers)
        self.train(self.training)
        self._adapter_added()

    def _adapter_added(self) -> None:
        """Bring up to date what a subclass keeps about `pretrained_model`."""

    def enable_checkpointing(self) -> None:
        """Switch gradient checkpointing on, under the name that this release of transformers has for it."""
        check_checkpointing(self)
        (getattr(self, "activation_checkpointing_enable", None) or self.gradient_checkpointing_enable)()

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        *,
        only_trainable: bool = False,
        state_dict: Mapping[str, Tensor] | None = None,
        is_main_process: bool = True,
        max_shard_size: int | str = "50GB",
        safe_serialization: Literal[True] = True,
    ) -> None:
        """Save the model or its adapter in the format of transformers or peft, and a head in `value_head.safetensors`.

        An earlier save in the folder is replaced only once this one is complete. If the model is sharded, every process
        must call this, and the first one writes.

        Args:
            save_directory: The folder to write to.
            only_trainable: Leave out the frozen weights, and record the name of the base model that has them. Only this
                package can load such a save.
            state_dict: The model's full state dict, if you have already gathered it.
            is_main_process: If False, this process writes nothing.
            max_shard_size: The largest size of one weights file, as in transformers.
            safe_serialization: Accepted for older scripts. It must be True.
        """
        if not safe_serialization:
            raise ValueError("Weights are saved as safetensors, so safe_serialization cannot be False.")
        if state_dict is None:
            check_finite(self, f"in {save_directory}")
        if state_dict is None and has_shards(self):
            is_main_process = is_main_process and torch.distributed.get_rank() == 0
            state_dict = state_to_save(self, keep=is_main_process)
        if only_trainable and not is_peft_model(self):
            check_base(self.transformers_model, save_directory)
        if is_main_process:
            with replacing(save_directory) as staging:
                self.write_files(staging, state_dict, only_trainable, max_shard_size=max_shard_size)

    def write_files(
        self, folder: Path, state_dict: Mapping[str, Tensor] | None, only_trainable: bool, **options: Any
    ) -> None:
        """Write the files of `save_pretrained` into an empty folder."""
        state = under(BACKBONE_PREFIX, self.state_dict() if state_dict is None else state_dict)
        write_model(self.pretrained_model, state, folder, describe(self, self.max_length), only_trainable, **options)

    def restore(self, saved: SavedFolder) -> None:
        """Load a save of this very model, as resuming does."""
        restore_model(self.pretrained_model, saved)
