"""The stock options for speed and memory, as they go together with the fast path."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from accelerate import Accelerator
from accelerate.utils import DynamoBackend
from transformers.integrations.liger import apply_liger_kernel

from ...forward.compiling import BlockCompiler, has_layers
from ...forward.hooks import overriding
from ...forward.modes import in_eval_mode
from ...forward.probe import foreign_code, is_half_precision
from ...introspection import Model, is_checkpointing, is_peft_model, unwrap_peft
from ...models.precision import has_bf16
from ...trl.configs import config_class
from ..arguments import BaseArguments

_CUDA_GRAPHS = ("reduce-overhead", "max-autotune", "cudagraphs")


class Compilation:
    """Takes `torch_compile` over from accelerate, which would compile the whole model for each packed batch."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._plugin = plugin = accelerator.state.dynamo_plugin
        self._options = {"backend": plugin.backend.value.lower(), "options": plugin.options, "disable": plugin.disable}
        self._options |= {} if plugin.options else {"mode": plugin.mode}
        self._is_on = plugin.backend != DynamoBackend.NO

    def fallback_reason(self, model: Model, uses_runner: bool) -> str | None:
        """Why the whole model is compiled, as in `Trainer`, or None."""
        if not self._is_on:
            return None
        if self._plugin.fullgraph or any(self._options.get(name) in _CUDA_GRAPHS for name in ("mode", "backend")):
            return (
                "torch_compile with CUDA graphs or fullgraph needs batches of one shape (use the default mode, or "
                "max-autotune-no-cudagraphs)"
            )
        has_blocks = uses_runner and has_layers(model) and not foreign_code(model)
        return None if has_blocks else "torch_compile has to compile this model as a whole, and not layer by layer"

    def compiler(self, is_whole: bool) -> BlockCompiler | None:
        """What the runner compiles with, unless accelerate compiles the whole model."""
        return BlockCompiler(self._options) if self._is_on and not is_whole else None

    def preparing(self, is_whole: bool) -> AbstractContextManager[None]:
        """For the time in which accelerate may prepare the model."""
        return nullcontext() if is_whole else overriding(self._plugin, backend=DynamoBackend.NO)


def apply_liger(model: Model, args: BaseArguments, keeps_our_loss: bool) -> None:
    """Give the model and its auxiliary models Liger's layers, and unless we form the logits its loss too."""
    own_loss = {"fused_linear_cross_entropy": False, "cross_entropy": False} if keeps_our_loss else {}
    for each in map(unwrap_peft, (model, *getattr(model, "companions", {}).values())):
        # transformers picks its Hub kernels again whenever the mode changes, which would undo Liger's norms.
        with in_eval_mode(each):
            each.train()
        each._use_kernels = False
        apply_liger_kernel(each, (args.liger_kernel_config or {}) | own_loss)


def check_precision(model: Model, accelerator: Accelerator, warn: Callable[[str], None]) -> None:
    """Say so if the run computes in fp32 on a GPU that has bf16."""
    if accelerator.mixed_precision == "no" and has_bf16(accelerator.device) and not is_half_precision(model):
        warn(
            "Training computes in fp32, although this GPU has bf16, which is several times as fast and which "
            "FlashAttention needs. Set bf16=True."
        )


def memory_remedies(model: Model, args: BaseArguments, is_training: bool) -> list[str]:
    """What would use less memory and is not in use yet, from what costs least to what costs most."""
    budget, rollouts = args.max_tokens_per_forward, getattr(args, "per_device_rollout_batch_size", None)
    is_ours = config_class(args) is None  # TRL's configs have no field for either.
    rollouts = rollouts if is_ours else None
    remedies = {
        "Set max_tokens_per_forward, for example to 8192. The results stay the same.": budget is None and is_ours,
        "Lower per_device_train_batch_size, and raise gradient_accumulation_steps.": is_training and not is_ours,
        f"Lower max_tokens_per_forward from {budget}.": budget is not None,
        f"If it ran out while sampling, lower per_device_rollout_batch_size from {rollouts}.": rollouts and is_training,
        "Lower per_device_eval_batch_size.": not is_training,
        "If compute_metrics reads logits, reduce them in preprocess_logits_for_metrics.": not is_training,
        "Set bf16=True.": has_bf16(args.device) and not (args.bf16 or args.fp16 or is_half_precision(model)),
        "Set gradient_checkpointing=True.": is_training and not is_checkpointing(model),
        "Set activation_offloading=True.": is_training and args.device.type != "cpu" and not args.activation_offloading,
        "Train an adapter (peft_config).": is_training and not is_peft_model(model),
        "Shard the model with FSDP or ZeRO-3, or load it in 4 bits under an adapter.": True,
        "Lower max_length, which cuts rows.": True,
    }
    return [remedy for remedy, applies in remedies.items() if applies]
