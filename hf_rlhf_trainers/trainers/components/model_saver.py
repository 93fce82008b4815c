"""Saves of a model that are standard ones and come back whole, also under DeepSpeed and FSDP2."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import save_fsdp_optimizer
from torch import Tensor, nn
from transformers import PreTrainedModel, ProcessorMixin
from transformers.trainer import SCHEDULER_NAME, TRAINING_ARGS_NAME

from ...checkpoints.atomic import replacing
from ...checkpoints.folder import SavedFolder, is_name
from ...checkpoints.names import ARGUMENTS_NAME
from ...checkpoints.trainable import check_base
from ...distributed.context import ParallelContext
from ...introspection import Model, is_peft_model, unwrap_head, unwrap_peft, virtual_tokens
from ...models.attributes import Attributes
from ...models.base import SavableWrapper
from ...models.heads.base import ModelWithHead
from ...models.options import Loading
from ...models.peft.files import resized_tables, write_adapter
from ...models.precision import HALF
from ...models.pretrained import restore_normalization
from ...models.processor_files import write_processor
from ...models.saving import complete_adapter, describe, restore_model, state_to_save, write_model
from ...models.tokenizers import load_processor_files
from ..arguments import BaseArguments, loading_options, own_value
from .critic import Critic, stays_sharded
from .pipeline import DataPipeline

State = dict[str, Tensor]

_MODEL_CARD_NAME = "README.md"


class ModelSaver:
    """Writes heads, a critic and JSON settings beside the stock files, and restores what stock loading skips.

    Under a distributed backend an adapter comes back from the standard files, and a full model from the backend's.
    """

    def __init__(
        self, args: BaseArguments, parallel: ParallelContext, data: DataPipeline, critic: Critic | None
    ) -> None:
        self.args, self._parallel, self._data, self._critic = args, parallel, data, critic

    def check(self, model: Model, source: object) -> None:
        """Raise now if the model, which was given as `source`, could not be saved later."""
        parallel = self._parallel
        policy = getattr(parallel.fsdp_plugin, "mixed_precision_policy", None)
        if (dtype := getattr(policy, "output_dtype", None)) in HALF:
            raise ValueError(
                f"FSDP's output_dtype is {dtype}, which would round losses, scores and log-probabilities. Leave it out "
                "of the mixed precision policy, and use accelerate 1.16 or newer."
            )
        if isinstance(model, SavableWrapper) and parallel.backend and not parallel.can_gather_weights:
            raise ValueError(f"A {type(model).__name__} needs FSDP version 2, or DeepSpeed without AutoTP.")
        if parallel.shards_weights and virtual_tokens(model):
            raise ValueError(
                "peft cannot save a prompt-learning adapter from sharded weights. Use DDP or ZeRO-2, or train LoRA "
                "instead."
            )
        if self._saves_only_trainable(model):
            check_base(unwrap_peft(model), self.args.output_dir)
        # They are read now, because the folder that has them may be a checkpoint that is deleted later.
        saved = Loading.parse(loading_options(self.args)).folder(source) if is_name(source) else None
        is_live = isinstance(self._data.processing_class, ProcessorMixin)
        self._processor_files = {} if is_live else load_processor_files(model, self._data.tokenizer, saved)

    def gather(self, model: Model, is_checkpoint: bool) -> State:
        """The weights to save, in the process that writes; none if a checkpoint leaves them to the backend."""
        if is_checkpoint and stays_sharded(model, self.args, self._parallel):
            return {}
        critic = {} if self._critic is None else self._critic.gather(model)
        return state_to_save(model, keep=self.args.should_save) | critic

    @contextmanager
    def replacing(self, folder: Path, model: Model, arguments: Mapping[str, object]) -> Iterator[Path]:
        """Yield an empty folder to `write` into, whose files then replace an earlier save in `folder` all at once."""
        if self._saves_only_trainable(model):
            check_base(unwrap_peft(model), folder)
        with replacing(folder) as staging:
            if is_peft_model(model) and (folder / _MODEL_CARD_NAME).is_file():  # peft adds to the one it finds.
                shutil.copy(folder / _MODEL_CARD_NAME, staging)
            yield staging
            write_processor(self._processor_files, staging)
            (staging / ARGUMENTS_NAME).write_text(json.dumps(arguments, indent=2, default=str) + "\n", encoding="utf-8")
        if self._critic is not None:
            self._critic.warn_of_another(folder, model)

    def write(self, folder: Path, model: Model, state: State | None, stock_save: Callable[..., None]) -> None:
        """Write the model with this `state`, or else its own. `stock_save` is `Trainer`'s, for a stock model."""
        max_length, only_trainable = self._data.limits(model).max_length, self._saves_only_trainable(model)
        given, state = state, model.state_dict() if state is None else state
        if state and not isinstance(model, SavableWrapper) and not only_trainable:
            stock_save(str(folder), None if given is None else dict(given))
            if is_peft_model(model):
                if resized_tables(model):
                    write_adapter(model, state, folder)
                complete_adapter(model, state, folder)
            describe(model, max_length).save(folder)
            return

        if not state:  # The weights are in the backend's own files alone.
            describe(model, max_length).save(folder)
        elif isinstance(model, SavableWrapper):
            model.max_length = max_length
            model.write_files(folder, state, only_trainable)
            if self._critic is not None:
                self._critic.write(folder, model, state)
        else:
            write_model(unwrap_head(model), state, folder, describe(model, max_length), only_trainable=True)
        processor = self._data.processing_class or getattr(self._data.collator, "tokenizer", None)
        if processor is not None:
            processor.save_pretrained(folder)
        torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def hides_adapter(self, model: Model) -> bool:
        """Whether `Trainer` would put a frozen base into the backend's files, for want of seeing a `PeftModel`."""
        return bool(self._parallel.backend) and isinstance(model, SavableWrapper) and is_peft_model(model)

    def write_optimizer(self, folder: str, wrapped: Any, optimizer: object, scheduler: Any) -> None:
        """Write the backend's files without the frozen base, for a model that `hides_adapter`."""
        if self._parallel.backend == "DeepSpeed":
            wrapped.save_checkpoint(folder, exclude_frozen_parameters=True)
        else:
            save_fsdp_optimizer(self._parallel.fsdp_plugin, self._parallel.accelerator, optimizer, wrapped, folder)
        # A scheduler from DeepSpeed's config is in DeepSpeed's files, and its wrapper's copy does no harm.
        if self.args.should_save:
            torch.save(scheduler.state_dict(), Path(folder, SCHEDULER_NAME))

    def allowing_absent_base(self, model: Model) -> AbstractContextManager[object]:
        """`Trainer` has DeepSpeed load strictly unless the model is a `PeftModel` itself."""

        def excuse_frozen(model: nn.Module, keys: nn.modules.module._IncompatibleKeys) -> None:
            state = model.state_dict(keep_vars=True)
            keys.missing_keys[:] = [name for name in keys.missing_keys if state[name].requires_grad]

        applies = self._parallel.backend == "DeepSpeed" and self.hides_adapter(model)
        return model.register_load_state_dict_post_hook(excuse_frozen) if applies else nullcontext()

    def restore(self, folder: str, model: Model, deepspeed_is_running: bool) -> bool:
        """Load a checkpoint's weights, and return whether `Trainer` need not.

        Stock loading goes by name, and only warns about tensors that are stored under another or not at all.
        """
        if not Path(folder).is_dir():
            return False  # On a node without the folder, stock loading says so.
        saved = SavedFolder(folder)
        stored, own = Attributes.of_folder(saved), Attributes.of(getattr(model, "config", None))
        if stored is not None and own is not None and stored.names != own.names:
            raise ValueError(
                f"{folder} predicts {', '.join(stored.names)}. To resume from it, set `attributes` to those names, in "
                "that order."
            )
        if self._parallel.backend and not (is_peft_model(model) and self._parallel.can_gather_weights):
            restore_normalization(model, saved)
            return False
        has_one_adapter = is_peft_model(model) and list(getattr(model, "peft_config", ())) == ["default"]
        if saved.metadata.head is not None and not isinstance(model, ModelWithHead):
            raise ValueError(
                f"{folder} holds a {saved.metadata.head.model}, but this model has no such head. Resume with the same "
                "class of model as that run."
            )
        if isinstance(model, SavableWrapper):
            model.restore(saved)
        elif has_one_adapter or (isinstance(model, PreTrainedModel) and (saved.stored or saved.metadata.base_model)):
            restore_model(unwrap_head(model), saved)
        else:
            return False
        restore_normalization(model, saved)
        if deepspeed_is_running:
            return False  # Its files lack all that is frozen, but only it can set its own copies of the rest.
        if self._critic is not None:
            self._critic.restore(saved, model)
        return True

    def _saves_only_trainable(self, model: Model) -> bool:
        return bool(own_value(self.args, "save_only_trainable")) and not is_peft_model(model)
