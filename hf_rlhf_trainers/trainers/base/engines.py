"""Standard checkpoints under DeepSpeed and FSDP2, whose own files hold the optimizer."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import save_fsdp_optimizer, send_to_device
from torch import nn
from transformers.trainer import SCHEDULER_NAME

from ...checkpoints.folder import SavedFolder
from ...introspection import forward_parameters, is_peft_model, virtual_tokens
from ...models.base import SavableWrapper
from ...models.precision import HALF
from ...models.pretrained import restore_normalization
from ...models.saving import state_to_save
from .checkpointing import CheckpointingMixin
from .parallelism import ParallelismMixin
from .saving import SavingMixin


class EnginesMixin(ParallelismMixin, CheckpointingMixin, SavingMixin):
    """Gathers what a save needs. An adapter comes back from the standard files, and a full model from the engine's."""

    _model_reads_whole_batch = False

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        policy = self.accelerator.state.fsdp_plugin.mixed_precision_policy if self.is_fsdp_enabled else None
        if (dtype := getattr(policy, "output_dtype", None)) in HALF:
            raise ValueError(
                f"FSDP's output_dtype is {dtype}, which would round losses, scores and log-probabilities. Leave it out "
                "of the mixed precision policy, and use accelerate 1.16 or newer."
            )
        if isinstance(self.model, SavableWrapper) and self._has_engine and not self._gathers_itself:
            raise ValueError(f"A {type(self.model).__name__} needs FSDP version 2, or DeepSpeed without AutoTP.")
        if self._shards_weights and virtual_tokens(self.model):
            raise ValueError("peft cannot save a learnt prompt from sharded weights. Use DDP or ZeRO-2, or LoRA.")

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train as the stock class does, but say why where that would fail deep inside DeepSpeed."""
        if self.is_deepspeed_enabled and self.deepspeed is not None and self.model_init is None:
            raise RuntimeError(
                "Under DeepSpeed a trainer cannot train once it has trained or evaluated. Use eval_on_start=True, or "
                "load the model again for a new trainer."
            )
        return super().train(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save as the stock class does, but whole whatever the engine's settings say. Every process must call it."""
        if not self._gathers_itself:
            return super().save_model(output_dir, _internal_call)
        if self.deepspeed is not None:
            self.deepspeed.empty_partition_cache()
        is_left_to_engine = self._staging is not None and self._checkpoints_stay_sharded
        self._save(output_dir, {} if is_left_to_engine else self._whole_state())
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
        return None

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """`Trainer` casts every float to DeepSpeed's dtype, also those that only the loss reads, such as advantages."""
        prepared = super()._prepare_inputs(inputs)
        if self.is_deepspeed_enabled and not self._model_reads_whole_batch:
            for name in inputs.keys() - forward_parameters(self.model):
                prepared[name] = send_to_device(inputs[name], self.args.device)
        return prepared

    def _whole_state(self) -> dict[str, Any]:
        return state_to_save(self.model, keep=self.args.should_save)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not (self._has_engine and self._hides_its_adapter):
            return super()._save_optimizer_and_scheduler(output_dir)
        if self.is_deepspeed_enabled:
            self.model_wrapped.save_checkpoint(output_dir, exclude_frozen_parameters=True)
        else:
            save_fsdp_optimizer(
                self.accelerator.state.fsdp_plugin, self.accelerator, self.optimizer, self.model, output_dir
            )
        # A scheduler from DeepSpeed's config is in DeepSpeed's files, and its wrapper's copy does no harm.
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))
        return None

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        if resume_from_checkpoint is not None and self.is_deepspeed_enabled:
            self._restore(resume_from_checkpoint)  # `Trainer` asks only DeepSpeed, which has no frozen reference.
        with self._allowing_absent_base():
            return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)

    def _load_best_model(self) -> None:
        if self.deepspeed is not None:
            self.deepspeed.empty_partition_cache()
        with self._allowing_absent_base():
            super()._load_best_model()

    def _restore(self, folder: str) -> bool:
        if not self._has_engine:
            return super()._restore(folder)
        if is_peft_model(self.model) and self._gathers_itself:
            # DeepSpeed's files lack all that is frozen, but only it can set a running engine's copies of the rest.
            return super()._restore(folder) and self.deepspeed is None
        if Path(folder).is_dir():
            restore_normalization(self.model, SavedFolder(folder))
        return False

    @contextmanager
    def _allowing_absent_base(self) -> Iterator[None]:
        """`Trainer` has DeepSpeed load strictly unless the model is a `PeftModel` itself."""

        def excuse_frozen(model: nn.Module, keys: Any) -> None:
            state = model.state_dict(keep_vars=True)
            keys.missing_keys[:] = [name for name in keys.missing_keys if state[name].requires_grad]

        applies = self.is_deepspeed_enabled and self._hides_its_adapter
        with self.model.register_load_state_dict_post_hook(excuse_frozen) if applies else nullcontext():
            yield

    @property
    def _hides_its_adapter(self) -> bool:
        """`Trainer` would save the frozen base in the engine's files, for want of seeing a `PeftModel`."""
        return isinstance(self.model, SavableWrapper) and is_peft_model(self.model)

    @property
    def _gathers_itself(self) -> bool:
        if not self.is_deepspeed_enabled:
            return self.is_fsdp_enabled and self.accelerator.is_fsdp2
        return self.accelerator.state.deepspeed_plugin.get_value("tensor_parallel.autotp_size", 0) <= 1

    @property
    def _shards_weights(self) -> bool:
        return (
            self.accelerator.state.deepspeed_plugin.zero_stage == 3
            if self.is_deepspeed_enabled
            else self.is_fsdp_enabled
        )

    @property
    def _checkpoints_stay_sharded(self) -> bool:
        """Whether the engine's config asks not to gather a full model for each checkpoint."""
        if not self._shards_weights or is_peft_model(self.model) or self.args.save_only_model:
            return False
        if self.is_fsdp_enabled:
            return "FULL_STATE_DICT" not in str(self.accelerator.state.fsdp_plugin.state_dict_type)
        plugin = self.accelerator.state.deepspeed_plugin
        return plugin.get_value("zero_optimization.stage3_gather_16bit_weights_on_model_save") is False
